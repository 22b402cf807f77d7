//! Who follows whom in a stream.

use foldhash::{HashMap, HashSet};

/// By followed and follower: whether the edge exists now.
pub type Changes = HashMap<(u64, u64), bool>;

#[derive(Default)]
pub struct Graph {
    followers: HashMap<u64, HashSet<u64>>,
    edges: usize,
    /// Since the last checkpoint, if there are checkpoints.
    pub changes: Option<Changes>,
}

impl Graph {
    pub fn edges(&self) -> usize {
        self.edges
    }

    #[inline]
    pub fn followers(&self, user: u64) -> Option<&HashSet<u64>> {
        self.followers.get(&user)
    }

    #[inline]
    pub fn set(&mut self, followed: u64, follower: u64, exists: bool) {
        let has_changed = if exists {
            self.followers.entry(followed).or_default().insert(follower)
        } else {
            self.remove(followed, follower)
        };
        if has_changed {
            self.edges = if exists { self.edges + 1 } else { self.edges - 1 };
            self.changes.as_mut().map(|changes| changes.insert((followed, follower), exists));
        }
    }

    fn remove(&mut self, followed: u64, follower: u64) -> bool {
        let Some(followers) = self.followers.get_mut(&followed) else { return false };
        let existed = followers.remove(&follower);
        // Going through a set takes as long as its capacity.
        match followers.len() {
            0 => drop(self.followers.remove(&followed)),
            length if length * 8 < followers.capacity() => followers.shrink_to(length * 2),
            _ => (),
        }
        existed
    }
}
