//! `tidewall schema`: the documents that describe both APIs and the fleet file.

use clap::ValueEnum;

use crate::failure::Failure;
use crate::output::{Output, print};

#[derive(Clone, Copy, ValueEnum)]
pub enum SchemaSubject {
    /// A JSON Schema, for editors
    FleetFile,
    /// The OpenAPI document of the coordinator
    Coordinator,
    /// The OpenAPI document of an agent
    Agent,
}

pub fn run(subject: SchemaSubject, output: Output) -> Result<(), Failure> {
    let document = match subject {
        SchemaSubject::FleetFile => shared::fleet_file::json_schema(),
        SchemaSubject::Coordinator => coordinator::openapi(),
        SchemaSubject::Agent => agent::openapi(),
    };
    match output {
        Output::Text => print(format_args!("{document:#}")),
        Output::Json => output.document(&document),
    }
    Ok(())
}
