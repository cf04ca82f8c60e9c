//! `tidewall import`: a Compose file becomes a fleet file, and a list of what did not carry over.

mod addresses;
mod check;
mod compose;
mod convert;
mod draft;
mod environment;
mod network;
mod program;
mod service;
mod storage;
mod traefik;
mod variables;
mod yaml;

use std::io::Write;
use std::path::{Path, PathBuf};

use compose::Compose;
use convert::{Imported, dropped, import};
use serde_json::json;
use shared::base::text::{counted, printable};

use crate::failure::Failure;
use crate::flags::pair;
use crate::output::Output;

const USUAL_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];

#[derive(clap::Args)]
pub struct ImportFlags {
    /// [default: compose.yaml, or another of the names that Compose looks for]
    file: Option<PathBuf>,
    /// The fleet file to write
    #[arg(long, default_value = "fleet.toml", value_name = "FILE")]
    out: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// A value for one of the Compose file's variables, in place of that in .env; may be repeated
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = pair::<String, String>)]
    vars: Vec<(String, String)>,
}

pub async fn run(flags: ImportFlags, output: Output) -> Result<(), Failure> {
    let ImportFlags { file, out, force, vars } = flags;
    let usual = || USUAL_NAMES.into_iter().find(|name| Path::new(name).exists());
    let file = file.unwrap_or_else(|| usual().unwrap_or(USUAL_NAMES[0]).into());
    let compose = Compose::read(&file, &out, &vars)?;
    let refuse =
        |why: &dyn std::fmt::Display| Failure::bad_input(format_args!("{} {why}", out.display()));
    if out.canonicalize().is_ok_and(|out| file.canonicalize().is_ok_and(|file| file == out)) {
        return Err(refuse(&"is the Compose file itself"));
    } else if !force && out.symlink_metadata().is_ok() {
        return Err(refuse(
            &"exists, and is left alone; pass --force to replace it, or name another with --out",
        ));
    }
    let mut imported = import(&compose).await.map_err(|why| compose::located(&file, why))?;
    let overrides = ["override.yaml", "override.yml"].map(|end| file.with_extension(end));
    for other in overrides.iter().filter(|other| other.exists()) {
        let message =
            format!("{}: `docker compose config` prints the two as one file", other.display());
        imported.notes.push(dropped(None, &compose.root, message));
    }
    let text = imported.to_toml();
    if let Some(why) = check::first_error(&text, &compose.out_dir) {
        return Err(refuse(&format_args!("is not written, since it would not be valid: {why}")));
    }
    write(&out, &text, force)
        .map_err(|error| refuse(&format_args!("cannot be written: {error}")))?;

    let Imported { project, tables, notes } = &imported;
    let notes: Vec<_> = notes.iter().chain(tables.iter().flat_map(|table| &table.notes)).collect();
    for group in notes.chunk_by(|a, b| a.service == b.service) {
        let file_name = file.to_string_lossy();
        output.say(
            console::style(printable(group[0].service.as_deref().unwrap_or(&file_name))).bold(),
        );
        for note in group {
            output.say(format_args!("  line {}: {note}", note.line));
        }
    }
    let (services, count) = (counted(tables.len(), "service"), counted(notes.len(), "note"));
    output.say(format_args!(
        "Wrote {}: project {project}, {services}, and {count} as comments.",
        out.display()
    ));
    let tables: Vec<_> = tables.iter().map(|draft| &draft.table).collect();
    output.document(&json!({ "file": out.to_string_lossy(), "project": project, "tables": tables, "notes": notes }));
    Ok(())
}

/// All of it or nothing. Only its owner can read it, since it holds the services' environment.
fn write(path: &Path, text: &str, may_replace: bool) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(compose::folder_of(path))?;
    file.write_all(text.as_bytes())?;
    if may_replace { file.persist(path) } else { file.persist_noclobber(path) }?;
    Ok(())
}
