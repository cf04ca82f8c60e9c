//! The calls to the ACME CA.

use planner::Now;
use planner::acme::{Answer, Errand, Fault, request_renewal};
use shared::acme::CertificateStatus;
use shared::route::Host;
use shared::wire::Problem;

use super::Engine;

impl Engine {
    /// To be asked after [`Self::act`], so that every call follows from what is committed.
    pub fn acme_errands(&mut self, now: Now) -> Vec<Errand> {
        if self.store_failure.is_some() || !self.gives_orders() {
            return Vec::new();
        }
        self.acme.errands(&self.fleet, &self.observed, self.rollout.acme_routing(), now)
    }

    pub fn take_acme_outcome(&mut self, errand: &Errand, outcome: Result<Answer, Fault>, now: Now) {
        self.acme.take(&mut self.fleet, errand, outcome, now);
    }

    pub fn renew_certificate(
        &mut self,
        host: &Host,
        now: Now,
    ) -> Result<CertificateStatus, Problem> {
        self.refuse_on_hold()?;
        let record = request_renewal(&mut self.fleet, host, now)?;
        Ok(self.view().automatic_certificate(&record))
    }
}
