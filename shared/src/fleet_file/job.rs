//! A `[job.NAME]` table. A job is a service without replicas, so it is planned like any other.

use std::sync::Arc;

use super::ports::Listening;
use super::program::{self, Environment};
use super::source::Located;
use super::value::Value;
use super::{Attachments, placement};
use crate::base::units::Period;
use crate::spec::job::{DEFAULT_KEPT_RUNS, DEFAULT_TIME_LIMIT, JobSpec, MAX_KEPT_RUNS};
use crate::spec::service::{Count, Role, ServiceSpec};

pub fn read(value: &Value, attachments: &mut dyn Attachments) -> Result<ServiceSpec, Located> {
    let name = super::own_name(value)?;
    let table = value.table().map_err(|_| value.expected("a table such as [job.backup]"))?;
    table.get("image").map_or_else(|| table.required("command"), Ok)?;
    let job = JobSpec {
        schedule: super::timetable(&table)?,
        overlap: table.read("overlap", Value::parsed)?.unwrap_or_default(),
        timeout: table.amount_or("timeout", DEFAULT_TIME_LIMIT)?,
        catch_up: table.amount_or("catch_up", Period::seconds(3600))?,
        kept_runs: (table.read("keep", |value| value.whole_number(MAX_KEPT_RUNS))?)
            .unwrap_or(DEFAULT_KEPT_RUNS),
    };
    let environment = Environment::read(&table, &Default::default(), attachments)?;
    let (run, declared) =
        program::run(&table, &environment, Listening::unnumbered(Role::Worker), attachments)?;
    let spec = ServiceSpec {
        name,
        run: Arc::new(run),
        architectures: declared.architectures,
        count: Count::Fixed(0),
        routes: Vec::new(),
        traffic: Default::default(),
        drain: Period::ZERO,
        queue: crate::spec::service::default_queue(),
        restart_with: Default::default(),
        copies: Default::default(),
        update: Default::default(),
        placement: placement::placement(&table)?,
        before_deploy: None,
        autoscale: None,
        job: Some(job),
        separate_data: false,
        scratch: Default::default(),
        open_to: Default::default(),
        aliases: Default::default(),
    };
    table.locate(spec.check())?;
    Ok(spec)
}
