//! How jobs lie in rows.
//!
//! Small jobs that were added together and are in the same state share one row, a run. Batches are taken and
//! acknowledged together as a rule, and then cost a few rows instead of hundreds. A run whose jobs are about to
//! differ is first broken into one row for each.

use crate::job::{Content, Head, Job};
use bytes::{Buf, BufMut};
use messaging_core::StoreError;
use messaging_core::clock::Millis;

/// A run's contents fill at most one page of the database.
const MAX_RUN_BYTES: usize = 4000;
/// For each job of a run: how far its id is above the first one's, and its size.
const MEMBER_BYTES: usize = 6;

/// One row.
#[derive(Clone)]
pub struct Run {
    pub shelf: i64,
    /// Of its first job, but with the size of all.
    pub head: Head,
    /// `None` for a single job.
    pub members: Option<Vec<u8>>,
    pub due_at: Option<Millis>,
    pub created_at: Millis,
    pub first_taken_at: Option<Millis>,
    pub expires_at: Option<Millis>,
    pub error: Option<String>,
    /// The jobs' contents one after the other, once they are fetched.
    pub contents: Option<Vec<u8>>,
}

impl Run {
    /// Packs new jobs, which are in the order they were added.
    pub fn pack(mut jobs: Vec<(i64, Job)>) -> Vec<Run> {
        jobs.sort_by_key(|(shelf, _)| *shelf);
        let mut runs = Vec::<Run>::new();
        for (shelf, Job { head, due_at, created_at, content, .. }) in jobs {
            let (bytes, expires_at) = (content.to_bytes(), content.message.view().expires_at);
            let head = Head { size: bytes.len() as i64, ..head };
            let (members, first_taken_at, error) = (None, None, None);
            let run = Run {
                shelf,
                head,
                members,
                due_at,
                created_at,
                first_taken_at,
                expires_at,
                error,
                contents: Some(bytes),
            };
            match runs.last_mut() {
                Some(last) if last.can_take(&run) => last.take(run),
                _ => runs.push(run),
            }
        }
        runs
    }

    fn can_take(&self, next: &Run) -> bool {
        let is_plain = |run: &Run| run.head.group.is_none() && run.expires_at.is_none();
        let is_alike = (self.shelf, self.head.state, self.due_at) == (next.shelf, next.head.state, next.due_at);
        let fits = (self.head.size + next.head.size) as usize <= MAX_RUN_BYTES
            && u32::try_from(next.head.id - self.head.id).is_ok();
        is_alike && fits && is_plain(self) && is_plain(next)
    }

    fn take(&mut self, next: Run) {
        let members =
            self.members.get_or_insert_with(|| [&[0; 4][..], &(self.head.size as u16).to_be_bytes()].concat());
        members.put_u32((next.head.id - self.head.id) as u32);
        members.put_u16(next.head.size as u16);
        self.head.size += next.head.size;
        self.contents.get_or_insert_default().extend_from_slice(&next.contents.unwrap_or_default());
    }

    pub fn len(&self) -> usize {
        self.members.as_ref().map_or(1, |members| members.len() / MEMBER_BYTES)
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        let members = self.members.iter().flat_map(|members| members.chunks_exact(MEMBER_BYTES));
        let members = members.map(|mut member| (i64::from(member.get_u32()), i64::from(member.get_u16())));
        let run = self.members.is_some().then(|| (self.head.position, self.len()));
        members.chain(self.members.is_none().then_some((0, self.head.size))).map(move |(offset, size)| Head {
            position: self.head.position + offset,
            id: self.head.id + offset,
            size,
            run,
            ..self.head.clone()
        })
    }

    /// Each job's head with its bytes. Nothing, if the contents were deleted before a reader fetched them.
    fn parts(&self) -> impl Iterator<Item = (Head, &[u8])> {
        let mut rest = self.contents.as_deref().unwrap_or_default();
        self.heads().map_while(move |head| rest.split_off(..head.size as usize).map(|bytes| (head, bytes)))
    }

    /// Those of its jobs that `admit` lets through.
    pub fn jobs(&self, admit: impl Fn(&Head) -> bool) -> impl Iterator<Item = Result<Job, StoreError>> {
        let Run { due_at, created_at, first_taken_at, .. } = *self;
        self.parts().filter(move |(head, _)| admit(head)).map(move |(head, bytes)| {
            Ok(Job {
                head,
                due_at,
                created_at,
                first_taken_at,
                error: self.error.clone(),
                content: Content::from_bytes(bytes)?,
            })
        })
    }

    /// One row for each job.
    pub fn broken_up(&self) -> impl Iterator<Item = Run> {
        self.parts().map(|(head, bytes)| Run {
            head: Head { run: None, ..head },
            members: None,
            contents: Some(bytes.into()),
            error: self.error.clone(),
            ..*self
        })
    }
}

/// A job of each run that is only partly among `heads`, which must all differ. A run that has been broken up since
/// its heads were read may be named too.
pub fn partly_covered(heads: &[Head]) -> Vec<i64> {
    let mut runs = Vec::from_iter(heads.iter().filter_map(|head| head.run));
    runs.sort_unstable();
    runs.chunk_by(|a, b| a == b).filter(|same| same.len() < same[0].1).map(|same| same[0].0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::State;
    use messaging_core::bus::{Message, Qos};

    fn job(id: i64, body: &[u8], group: Option<&str>) -> Job {
        let group = group.map(str::to_owned);
        let head = Head {
            position: id,
            id,
            state: State::Ready,
            attempts: 0,
            lease: 0,
            group,
            source: None,
            size: 0,
            run: None,
        };
        let content = Content::new(None, Message::new("", body, Qos::AtLeastOnce));
        Job { head, due_at: None, created_at: 0, first_taken_at: None, error: None, content }
    }

    #[test]
    fn only_small_plain_neighbours_share_a_row_and_all_read_back() {
        let bodies: [(i64, &[u8], _); 7] = [
            (1, b"a", None),
            (2, b"other", None),
            (1, b"", None),
            (1, b"b", Some("g")),
            (1, &[7; 3960], None),
            (1, b"c", None),
            (1, b"d", None),
        ];
        let runs =
            Run::pack((10..).zip(bodies).map(|(id, (shelf, body, group))| (shelf, job(id, body, group))).collect());
        assert_eq!(Vec::from_iter(runs.iter().map(Run::len)), [2, 1, 1, 2, 1]);
        for runs in [runs.iter().flat_map(Run::broken_up).collect(), runs.clone()] {
            for job in runs.iter().flat_map(|run| run.jobs(|_| true)).map(Result::unwrap) {
                assert_eq!((job.content.body(), job.head.position), (bodies[job.head.id as usize - 10].1, job.head.id));
            }
            assert_eq!(runs.iter().map(Run::len).sum::<usize>(), bodies.len());
        }
        let heads = Vec::from_iter(runs.iter().flat_map(Run::heads));
        assert_eq!((partly_covered(&heads), partly_covered(&heads[1..])), (vec![], vec![10]));
    }
}
