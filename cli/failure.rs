//! How a command fails: one message, one code for programs, and the exit status.

use std::fmt::Display;
use std::process::ExitCode;

use console::style;
use serde_json::{Value, json};
use shared::base::text::printable;
use shared::fleet_file::FileError;
use shared::wire::{Problem, ProblemCode};

use crate::output::{Output, complain};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

#[derive(Debug)]
pub struct Failure {
    exit: u8,
    /// The `error` object, with at least `code` and `message`.
    error: Value,
    /// Lines for people, after the message.
    details: Option<String>,
    /// The JSON document that the error joins, such as the plan.
    document: Value,
}

impl Failure {
    pub fn new(code: &str, message: impl Display) -> Self {
        let error = json!({ "code": code, "message": format!("{message:#}") });
        Self { exit: FAILED, error, details: None, document: json!({}) }
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self { exit: BAD_INPUT, ..Self::new("bad_input", message) }
    }

    /// The exit status of another program, which has said all there is to say.
    pub fn passed_on(exit: u8) -> Self {
        Self { exit, error: Value::Null, details: None, document: Value::Null }
    }

    pub fn with_details(self, details: String) -> Self {
        Self { details: Some(details).filter(|details| !details.is_empty()), ..self }
    }

    pub fn within(self, document: Value) -> Self {
        Self { document, ..self }
    }

    /// For a failure that is only a part of another.
    pub fn into_error(self) -> anyhow::Error {
        anyhow::anyhow!("{}", self.error["message"].as_str().unwrap_or_default())
    }

    pub fn report(mut self, output: Output) -> ExitCode {
        if self.error.is_null() {
            return self.exit.into();
        } else if output == Output::Text {
            let message = self.error["message"].as_str().unwrap_or_default();
            complain(format_args!(
                "{} {}",
                style("error:").red().bold().for_stderr(),
                printable(message)
            ));
            if let Some(details) = &self.details {
                complain(details);
            }
        }
        self.document["error"] = self.error;
        output.document(&self.document);
        self.exit.into()
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::new("failed", error)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        let code = json!(problem.code);
        let failure = Self::new(code.as_str().unwrap_or_default(), problem.detail);
        match problem.code {
            ProblemCode::BadRequest | ProblemCode::TooLarge => Self { exit: BAD_INPUT, ..failure },
            ProblemCode::Unavailable if problem.is_unanswered => {
                failure.with_details("Is the coordinator, or `tidewall dev`, running?".into())
            }
            _ => failure,
        }
    }
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        let mut failure = Self::bad_input(&error);
        failure.error["file"] = json!(error.file);
        failure.error["line"] = json!(error.line);
        failure.error["column"] = json!(error.column);
        failure.with_details(error.excerpt.unwrap_or_default())
    }
}
