//! Watches an edge that is out of service, until its traffic has ceased.

use std::time::Instant;

use shared::haproxy::names::is_service_backend;
use shared::haproxy::render::Render;
use shared::wire::proxy::Traffic;

use super::session::Session;
use super::survey;

#[derive(Default)]
pub struct TrafficWatch {
    /// The count of requests, and since when nothing has happened.
    last: Option<(u64, Instant)>,
    pub state: Option<Traffic>,
}

impl TrafficWatch {
    /// Only requests to services count; a load balancer's polling of `ready_path` does not.
    pub async fn sample(
        &mut self,
        session: &mut Session,
        render: &Render,
        old_workers: usize,
    ) -> anyhow::Result<()> {
        let Some(quiet) = render.out_of_service() else {
            *self = Self::default();
            return Ok(());
        };
        let (mut total, mut in_flight) = (0_u64, 0_u32);
        for [name, all, current] in
            survey::stats(session, None, survey::StatsOf::Backends, ["pxname", "stot", "scur"])
                .await?
        {
            if is_service_backend(&name) {
                total = total.wrapping_add(all.parse().unwrap_or(0));
                in_flight = in_flight.saturating_add(current.parse().unwrap_or(0));
            }
        }
        let idle = in_flight == 0 && old_workers == 0;
        let still = self.last.filter(|(count, _)| idle && *count == total);
        let (_, since) = *self.last.insert(still.unwrap_or((total, Instant::now())));
        let ceased = idle && since.elapsed() >= quiet.duration();
        self.state = Some(if ceased { Traffic::Ceased } else { Traffic::Flowing { in_flight } });
        Ok(())
    }
}
