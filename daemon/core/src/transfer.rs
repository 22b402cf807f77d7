//! The bound on the memory of large requests that are still arriving, for all connections together.

use crate::{Refusal, RefusalKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Every connection may hold this much, whatever the others do. A client without a login needs no more.
pub const OWN_BYTES: usize = 128 << 10;

/// `limits.all_transfers`.
pub struct Transfers {
    total: AtomicUsize,
    lent: AtomicUsize,
}

impl Transfers {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Transfers { total: total.into(), lent: 0.into() })
    }

    pub(crate) fn resize(&self, total: usize) {
        self.total.store(total, Ordering::Relaxed);
    }

    pub fn begin(self: &Arc<Self>) -> Transfer {
        Transfer { all: self.clone(), borrowed: 0 }
    }
}

/// One connection's share.
pub struct Transfer {
    all: Arc<Transfers>,
    borrowed: usize,
}

impl Transfer {
    /// It now holds this many bytes. A transfer that is alone is never refused.
    #[inline]
    pub fn hold(&mut self, bytes: usize) -> Result<(), Refusal> {
        match bytes.saturating_sub(OWN_BYTES) {
            wanted if wanted == self.borrowed => Ok(()),
            wanted => self.borrow(wanted),
        }
    }

    fn borrow(&mut self, wanted: usize) -> Result<(), Refusal> {
        let (own, total) = (self.borrowed, self.all.total.load(Ordering::Relaxed));
        let change = |lent| Some(lent - own + wanted).filter(|&new| new <= total || wanted < own || lent == own);
        self.all.lent.try_update(Ordering::Relaxed, Ordering::Relaxed, change).map_err(|_| {
            Refusal::new(RefusalKind::Full, "other large messages fill `limits.all_transfers`; try again shortly")
        })?;
        self.borrowed = wanted;
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.hold(0);
    }
}
