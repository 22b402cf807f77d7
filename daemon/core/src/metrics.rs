//! Metrics for Prometheus, gathered when it asks.

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

pub(crate) const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Label = [(&'static str, String); 1];

/// Names get `messaging_` and their module's name in front, and counters `_total` behind.
#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    pub(crate) prefix: String,
}

fn label(name: &'static str, value: impl AsRef<str>) -> Label {
    [(name, value.as_ref().into())]
}

impl Metrics {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        self.registry.register(
            format!("{}_{name}", self.prefix),
            help,
            ConstGauge::new(value.try_into().unwrap_or(i64::MAX)),
        );
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.registry.register(format!("{}_{name}", self.prefix), help, ConstCounter::new(value));
    }

    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        by: &'static str,
        values: impl Iterator<Item = (impl AsRef<str>, i64)>,
    ) {
        let family = Family::<Label, Gauge>::default();
        values.for_each(|(key, value)| _ = family.get_or_create(&label(by, key)).set(value));
        self.registry.register(format!("{}_{name}", self.prefix), help, family);
    }

    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        by: &'static str,
        values: impl Iterator<Item = (impl AsRef<str>, u64)>,
    ) {
        let family = Family::<Label, Counter>::default();
        values.for_each(|(key, value)| _ = family.get_or_create(&label(by, key)).inc_by(value));
        self.registry.register(format!("{}_{name}", self.prefix), help, family);
    }

    pub(crate) fn to_text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
