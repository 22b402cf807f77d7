//! The bound on what is buffered for slow readers, for each of them and for all together.

use crate::config::Limits;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Every reader may buffer this much whatever the others do, and borrows more in steps of this size.
const STEP: usize = 256 << 10;

/// The memory that all readers share.
#[derive(Default)]
pub struct Budget {
    per_reader: AtomicUsize,
    total: AtomicUsize,
    lent: AtomicUsize,
}

impl Budget {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let budget = Arc::<Budget>::default();
        budget.resize(limits);
        budget
    }

    pub(crate) fn resize(&self, limits: &Limits) {
        self.per_reader.store(limits.reader_buffer.bytes(), Ordering::Relaxed);
        self.total.store(limits.all_reader_buffers.bytes(), Ordering::Relaxed);
    }
}

/// One reader's share of the [`Budget`].
pub struct Allowance {
    budget: Arc<Budget>,
    borrowed: usize,
}

impl Allowance {
    pub fn new(budget: Arc<Budget>) -> Self {
        Allowance { budget, borrowed: 0 }
    }

    /// Whether a reader with `buffered` bytes waiting may be given one more message, of any size.
    #[inline]
    pub fn admits(&mut self, buffered: usize) -> bool {
        buffered < self.budget.per_reader.load(Ordering::Relaxed)
            && (buffered < STEP + self.borrowed || self.borrow(buffered))
    }

    #[cold]
    fn borrow(&mut self, buffered: usize) -> bool {
        let more = buffered - self.borrowed;
        let total = self.budget.total.load(Ordering::Relaxed);
        let taken = self
            .budget
            .lent
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |lent| Some(lent + more).filter(|&lent| lent <= total));
        self.borrowed += if taken.is_ok() { more } else { 0 };
        taken.is_ok()
    }

    /// Gives back what is no longer needed for `buffered` bytes.
    #[inline]
    pub fn shrink_to(&mut self, buffered: usize) {
        if self.borrowed > buffered {
            self.budget.lent.fetch_sub(self.borrowed - buffered, Ordering::Relaxed);
            self.borrowed = buffered;
        }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_took_the_budget_leaves_others_their_own_step_and_gives_it_back() {
        let budget = Arc::new(Budget { per_reader: (8 * STEP).into(), total: (4 * STEP).into(), lent: 0.into() });
        let (mut slow, mut other) = (Allowance::new(budget.clone()), Allowance::new(budget));
        assert!(slow.admits(4 * STEP) && !slow.admits(5 * STEP));
        assert!(other.admits(STEP - 1) && !other.admits(STEP));
        drop(slow);
        assert!(other.admits(4 * STEP) && !other.admits(8 * STEP));
    }
}
