//! The node's latest report. Each actor owns one part of it, and the API waits on changes.

use shared::base::ids::BootId;
use shared::wire::node::{Feature, HostReport, NodeReport, ReportVersion, Workloads};
use shared::wire::proxy::ProxyReport;
use tokio::sync::watch;

#[derive(Clone)]
pub struct Reporter(watch::Sender<NodeReport>);

/// A kernel that has it binds the wildcard even while no interface has such an address.
fn has_ipv6() -> bool {
    std::net::UdpSocket::bind("[::]:0").is_ok()
}

impl Reporter {
    pub fn new() -> Self {
        Self(watch::Sender::new(NodeReport {
            version: ReportVersion {
                boot: BootId::from_bits(files::random::random_bits()),
                sequence: 0,
            },
            agent_version: env!("CARGO_PKG_VERSION").into(),
            workloads: Workloads::default(),
            proxy: None,
            host: HostReport {
                features: Feature::ALL.into(),
                has_ipv6: has_ipv6(),
                ..HostReport::default()
            },
            gauges: Vec::new(),
        }))
    }

    pub fn set_workloads(&self, workloads: Workloads) {
        self.set(workloads, |report| &mut report.workloads);
    }

    pub fn set_proxy(&self, proxy: ProxyReport) {
        self.set(Some(proxy), |report| &mut report.proxy);
    }

    pub fn set_gauges(&self, gauges: Vec<shared::wire::workload::Gauge>) {
        self.set(gauges, |report| &mut report.gauges);
    }

    pub fn watch(&self) -> watch::Receiver<NodeReport> {
        self.0.subscribe()
    }

    pub fn edit_host(&self, edit: impl FnOnce(&mut HostReport)) {
        // Under the lock, since several threads edit this part.
        self.0.send_if_modified(|report| {
            let before = report.host.clone();
            edit(&mut report.host);
            let changed = report.host != before;
            report.version.sequence += u64::from(changed);
            changed
        });
    }

    fn set<T: PartialEq>(&self, new: T, part: fn(&mut NodeReport) -> &mut T) {
        self.0.send_if_modified(|report| {
            let changed = *part(report) != new;
            if changed {
                *part(report) = new;
                report.version.sequence += 1;
            }
            changed
        });
    }

    pub fn is_manual(&self) -> bool {
        self.0.borrow().host.manual.is_some()
    }

    pub fn current(&self) -> NodeReport {
        self.0.borrow().clone()
    }

    pub async fn next_after(&self, seen: ReportVersion) -> NodeReport {
        // The sender is in `self`, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|report| report.version != seen).await;
        self.current()
    }
}
