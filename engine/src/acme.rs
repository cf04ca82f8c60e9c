//! The calls to the ACME CA.

use planner::controllers::acme::{AcmeRequest, Answer, Fault, request_renewal};
use shared::api::certificates::CertificateStatus;
use shared::base::units::Now;
use shared::spec::route::Host;
use shared::wire::Problem;

use crate::Engine;

impl Engine {
    /// To be asked after [`Self::act`], so that every call follows from what is committed.
    pub fn acme_requests(&mut self, now: Now) -> Vec<AcmeRequest> {
        if self.store_failure.is_some() || !self.gives_orders() {
            return Vec::new();
        }
        self.acme.errands(
            &self.fleet,
            &self.observed,
            self.planner.rollout.routing.fence_of_certificates(),
            now,
        )
    }

    pub fn take_acme_outcome(
        &mut self,
        errand: &AcmeRequest,
        outcome: Result<Answer, Fault>,
        now: Now,
    ) {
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
