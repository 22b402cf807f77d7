//! The bound on the memory of all subscriptions.

use super::filter_map::cost;
use crate::{Context, Refusal, RefusalKind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// Room for subscriptions that are granted, until they are in the routing tables.
pub struct Reservation {
    context: Arc<Context>,
    bytes: usize,
}

impl Reservation {
    pub fn new(context: &Arc<Context>) -> Self {
        Reservation { context: context.clone(), bytes: 0 }
    }

    /// A stored subscription is in two tables while its client is connected.
    pub fn add(&mut self, filter: &str, is_stored: bool) -> Result<(), Refusal> {
        let (context, reserved) = (&self.context, &self.context.bus.0.reserved_bytes);
        let used = context.bus.routes().bytes() + reserved.load(Ordering::Relaxed);
        if used >= context.config().limits.all_subscriptions.bytes() {
            return Err(Refusal::new(RefusalKind::Full, "the daemon's subscriptions fill `limits.all_subscriptions`"));
        }
        let bytes = cost(filter, true) * (1 + usize::from(is_stored));
        reserved.fetch_add(bytes, Ordering::Relaxed);
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.context.bus.0.reserved_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
