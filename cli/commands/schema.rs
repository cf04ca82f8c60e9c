//! `tidewall schema`: the documents that describe both APIs and the fleet file.

use clap::ValueEnum;

use crate::failure::Failure;
use crate::output::{Output, print};

#[derive(Clone, Copy, ValueEnum)]
pub enum Subject {
    /// A JSON Schema, for editors
    FleetFile,
    /// The OpenAPI document of the coordinator
    Coordinator,
    /// The OpenAPI document of an agent
    Agent,
}

pub fn run(subject: Subject, output: Output) -> Result<(), Failure> {
    let document = match subject {
        Subject::FleetFile => shared::fleet_file::json_schema(),
        Subject::Coordinator => coordinator::openapi(),
        Subject::Agent => agent::openapi(),
    };
    match output {
        Output::Text => print(format_args!("{document:#}")),
        Output::Json => output.document(&document),
    }
    Ok(())
}
