//! Man pages and shell completions, made from the command line's own definition.

use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::args::Cli;
use crate::failure::Failure;
use crate::output::Output;

pub fn completions(shell: Shell, output: Output) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tidewall", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.say(script.trim_end());
    output.document(&json!({ "script": script }));
    Ok(())
}

pub fn write(dir: &Path, output: Output) -> Result<(), Failure> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    output.document(&json!({}));
    Ok(())
}
