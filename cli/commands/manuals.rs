//! Man pages and shell completions, made from the command line's own definition.

use std::path::Path;

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;
use serde_json::json;

use crate::failure::Failure;
use crate::output::Output;

pub fn completions(mut definition: Command, shell: Shell, output: Output) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition, "tidewall", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.say(script.trim_end());
    output.document(&json!({ "script": script }));
    Ok(())
}

pub fn write(definition: Command, dir: &Path, output: Output) -> Result<(), Failure> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(definition, dir))
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    output.document(&json!({}));
    Ok(())
}
