//! What both daemons tell Prometheus, and how.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

use actix_web::HttpResponse;
use files::blobs::Blobs;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shared::wire::{Problem, ProblemCode};

use super::server::Answer;
use crate::routes::content::OPEN_METRICS;

/// Values are not escaped, so they must be checked names.
pub type Labels = Vec<(&'static str, String)>;

/// Answers given, by route and status. Both come from the daemon, so there are only so many.
#[derive(Default)]
pub struct RequestCounts(Mutex<BTreeMap<(&'static str, u16), u64>>);

impl RequestCounts {
    pub(crate) fn count(&self, route: &'static str, status: u16) {
        *self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((route, status))
            .or_default() += 1;
    }
}

/// Made afresh for each scrape, so that no series outlives its subject. Samples with equal labels
/// add up.
pub struct MetricsPage(Registry);

impl MetricsPage {
    pub fn of_daemon(requests: &RequestCounts, blobs: &Blobs) -> Self {
        let mut page = Self(Registry::with_prefix("tidewall"));
        let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
        page.gauge("build", "Always 1, with the daemon's version", [(version, 1)]);
        if let Some(free) = blobs.free_space() {
            page.value(
                "disk_free_bytes",
                "Free space where the daemon keeps its state",
                free.0 as f64,
            );
        }
        let counts = requests.0.lock().unwrap_or_else(PoisonError::into_inner);
        let counts = counts.iter().map(|((route, status), count)| {
            (vec![("route", route.to_string()), ("status", status.to_string())], *count)
        });
        page.counter("api_requests", "Requests that the daemon has answered", counts);
        page
    }

    pub fn value(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.gauge(name, help, [(Vec::new(), value)]);
    }

    pub fn gauge<V: Into<f64>>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, V)>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value.into());
        }
        self.0.register(name, help, family);
    }

    /// Its name gets `_total`.
    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (labels, count) in samples {
            family.get_or_create(&labels).inc_by(count);
        }
        self.0.register(name, help, family);
    }

    pub fn response(&self) -> Answer<HttpResponse> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.0)
            .map_err(|error| Problem::new(ProblemCode::Internal, error))?;
        Ok(HttpResponse::Ok()
            .content_type(format!("{OPEN_METRICS}; version=1.0.0; charset=utf-8"))
            .body(text))
    }
}

/// Passes on another's metrics as they come. Whatever they hold, no browser takes them for a page.
pub fn relay(answer: reqwest::Response) -> HttpResponse {
    let given = answer.headers().get("content-type").map(|value| value.as_bytes());
    let content_type = match given {
        Some(given) if given.starts_with(OPEN_METRICS.as_bytes()) => {
            format!("{OPEN_METRICS}; version=1.0.0; charset=utf-8")
        }
        _ => "text/plain; version=0.0.4".into(),
    };
    HttpResponse::Ok()
        .content_type(content_type)
        .insert_header(("x-content-type-options", "nosniff"))
        .streaming(answer.bytes_stream())
}
