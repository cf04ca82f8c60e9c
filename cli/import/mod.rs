//! `tidewall import`: a Compose file becomes a fleet file, and a list of what did not carry over.

mod convert;
mod load;

use std::io::Write;
use std::path::{Path, PathBuf};

use convert::{Imported, Target};
use load::source::{folder_of, real_folder_of};
use load::variables::Variables;
use serde_json::json;
use shared::base::text::{counted, joined, printable};

use crate::failure::Failure;
use crate::flags::pair;
use crate::output::Output;

#[derive(clap::Args)]
pub struct ImportFlags {
    /// A Compose file or its folder, with the override file there; or several files, to merge in
    /// this order [default: .]
    #[arg(value_name = "FILE", conflicts_with = "exact_files")]
    files: Vec<PathBuf>,
    /// A Compose file, without the override file beside it; may be repeated
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    exact_files: Vec<PathBuf>,
    /// Also import the services of this profile; may be repeated [default: COMPOSE_PROFILES in .env]
    #[arg(long = "profile", value_name = "NAME")]
    profiles: Vec<String>,
    /// Read this in place of .env; may be repeated
    #[arg(long = "env-file", value_name = "FILE")]
    env_files: Vec<PathBuf>,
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
    let ImportFlags { files, exact_files, profiles, env_files, out, force, vars } = flags;
    let found_at = match (&files[..], &exact_files[..]) {
        ([], []) => Some(".".into()),
        ([one], _) => Some(one.clone()),
        _ => None,
    };
    let (files, variables) = ([files, exact_files].concat(), Variables::from_iter(vars));
    let compose = load::load(&load::Request { found_at, files, env_files, profiles, variables })?;
    let refuse = |path: &Path, why: &dyn std::fmt::Display| {
        Failure::bad_input(format_args!("{} {why}", path.display()))
    };
    let is_out = |file: &PathBuf| {
        out.canonicalize().is_ok_and(|out| file.canonicalize().is_ok_and(|file| file == out))
    };
    if compose.files.iter().any(is_out) {
        return Err(refuse(&out, &"is the Compose file itself"));
    }
    let stem = out.file_stem().unwrap_or_default().to_string_lossy().into();
    let imported = convert::convert(&compose, &Target { dir: real_folder_of(&out)?, stem }).await?;
    let text = imported.to_toml();
    let Imported { project, tables, notes } = &imported;
    let beside = imported.attachments().map(|(path, text)| (folder_of(&out).join(path), text));
    let written: Vec<_> = beside.chain([(out.clone(), &text)]).collect();
    if let Some((path, _)) = written.iter().rfind(|it| !force && it.0.symlink_metadata().is_ok()) {
        let why =
            "exists, and is left alone; pass --force to replace it, or name another with --out";
        return Err(refuse(path, &why));
    }
    for (path, text) in &written {
        write(path, text, force)
            .map_err(|error| refuse(path, &format_args!("cannot be written: {error}")))?;
    }

    let read: Vec<_> = compose.files.iter().map(|file| file.to_string_lossy()).collect();
    output.say(format_args!("Read {}.", printable(&joined(&read, ", "))));
    let notes: Vec<_> = notes.iter().chain(tables.iter().flat_map(|table| &table.notes)).collect();
    for group in notes.chunk_by(|a, b| a.service == b.service) {
        let heading = group[0].service.as_deref().unwrap_or(project);
        output.say(console::style(printable(heading)).bold());
        for note in group {
            let file = if read.len() > 1 { format!("{}, ", note.file) } else { String::new() };
            output.say(format_args!("  {}line {}: {note}", printable(&file), note.line));
        }
    }
    let (services, count) = (counted(tables.len(), "service"), counted(notes.len(), "note"));
    output.say(format_args!(
        "Wrote {}: project {project}, {services}, and {count} as comments.",
        out.display()
    ));
    let tables: Vec<_> = tables.iter().map(|draft| &draft.table).collect();
    output.document(&json!({
        "file": out.to_string_lossy(), "read": read, "project": project, "tables": tables, "notes": notes
    }));
    Ok(())
}

/// All of it or nothing. Only its owner can read it, since it holds the services' environment.
fn write(path: &Path, text: &str, may_replace: bool) -> std::io::Result<()> {
    std::fs::create_dir_all(folder_of(path))?;
    let mut file = tempfile::NamedTempFile::new_in(folder_of(path))?;
    file.write_all(text.as_bytes())?;
    if may_replace { file.persist(path) } else { file.persist_noclobber(path) }?;
    Ok(())
}
