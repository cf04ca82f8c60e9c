//! Asks before something is changed.

use std::io::{BufRead, IsTerminal, Write};

use crate::failure::Failure;
use crate::output::Output;

pub fn confirm(question: &str, output: Output) -> Result<(), Failure> {
    if !std::io::stdin().is_terminal() || output == Output::Json {
        return Err(Failure::bad_input(
            "nothing was changed: there is no terminal to ask on, so pass --yes",
        ));
    }
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    let _ = std::io::stdin().lock().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::new("declined", "nothing was changed")),
    }
}
