//! Measures the replicas of services that have a canary or scale by themselves. With none, it sleeps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use shared::base::ids::ReplicaId;
use shared::wire::proxy::WorkerId;
use shared::wire::replica::WantedSet;
use shared::wire::workload::Gauge;

use crate::keeper::cpu_time;
use crate::proxy::counters;
use crate::reports::Reporter;
use crate::wanted::WantedReceiver;

const SAMPLES_PER_REPORT: u32 = 5;
const SAMPLE_PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Meter {
    gauges: BTreeMap<ReplicaId, Gauge>,
    worker: Option<WorkerId>,
    /// That worker's last counts of requests and errors.
    counts: BTreeMap<ReplicaId, (u64, u64)>,
    cpu: BTreeMap<u32, (Instant, Duration)>,
}

pub async fn measure(mut wanted: WantedReceiver, proxy_dir: PathBuf, reporter: Reporter) {
    let mut meter = Meter::default();
    loop {
        let set = wanted.borrow_and_update().clone().filter(|set| !set.gauged.is_empty());
        let Some(set) = set else {
            meter = Meter::default();
            reporter.set_gauges(Vec::new());
            match wanted.changed().await {
                Ok(()) => continue,
                Err(_) => return,
            }
        };
        for gauge in meter.gauges.values_mut() {
            (gauge.milli_in_flight, gauge.millicpu) = (0, None);
        }
        for _ in 0..SAMPLES_PER_REPORT {
            tokio::time::sleep(SAMPLE_PAUSE).await;
            meter.sample_proxy(&proxy_dir, &set).await;
        }
        meter.sample_cpu(&set, &reporter).await;
        meter.gauges.retain(|id, gauge| meter.counts.contains_key(id) || gauge.millicpu.is_some());
        reporter.set_gauges(meter.gauges.values().copied().collect());
    }
}

impl Meter {
    fn gauge(&mut self, replica: ReplicaId) -> &mut Gauge {
        let unused =
            Gauge { replica, request_count: 0, error_count: 0, milli_in_flight: 0, millicpu: None };
        self.gauges.entry(replica).or_insert(unused)
    }

    async fn sample_proxy(&mut self, dir: &Path, set: &WantedSet) {
        // The node has no proxy, or it is reloading.
        let Ok((worker, rows)) = counters::read(dir, &set.gauged, &set.gauged_backends).await
        else {
            return;
        };
        let mut last = std::mem::take(&mut self.counts);
        if self.worker.replace(worker.clone()) != Some(worker) {
            last.clear();
        }
        for row in rows {
            let (requests, errors) = last.remove(&row.replica).unwrap_or_default();
            self.counts.insert(row.replica, (row.requests, row.errors));
            let gauge = self.gauge(row.replica);
            let add = |sum: &mut u64, more| *sum = sum.saturating_add(more);
            add(&mut gauge.request_count, row.requests.saturating_sub(requests));
            add(&mut gauge.error_count, row.errors.saturating_sub(errors));
            let in_flight = row.in_flight.saturating_mul(1000) / u64::from(SAMPLES_PER_REPORT);
            add(&mut gauge.milli_in_flight, in_flight);
        }
    }

    async fn sample_cpu(&mut self, set: &WantedSet, reporter: &Reporter) {
        let workloads = reporter.current().workloads;
        let own = set.replicas.iter().filter(|replica| set.gauged.contains(&replica.service));
        let own: BTreeMap<_, _> =
            own.filter_map(|it| Some((workloads.replica(it.id)?.pid?, it.id))).collect();
        let (pids, last) = (own.keys().copied().collect::<Vec<_>>(), std::mem::take(&mut self.cpu));
        if pids.is_empty() {
            return;
        }
        let times = tokio::task::spawn_blocking(move || cpu_time(&pids)).await.unwrap_or_default();
        let now = Instant::now();
        for ((pid, id), time) in own.into_iter().zip(times) {
            self.cpu.insert(pid, (now, time));
            if let Some((at, before)) = last.get(&pid) {
                let cpus = time.saturating_sub(*before).div_duration_f64(now - *at);
                self.gauge(id).millicpu = Some((cpus * 1000.0) as u64);
            }
        }
    }
}
