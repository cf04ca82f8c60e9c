//! Taking a backup of a running coordinator, and restoring one into a state folder.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use coordinator::backup::{self, Restored, RestoredKeys, Summary};
use files::envelope::{Decrypting, Encrypting, MAGIC};
use reqwest::Response;
use serde_json::json;
use shared::base::text::{counted, joined, printable};
use transport::client::root_cause;
use transport::routes::coordinator::GetBackup;

use crate::connection::Connection;
use crate::failure::Failure;
use crate::input;
use crate::output::Output;
use crate::output::table::table;
use crate::prompt::confirm;

const PASSPHRASE_VARIABLE: &str = "TIDEWALL_BACKUP_PASSPHRASE";
const MAX_PASSPHRASE_BYTES: u64 = 4096;
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(48 * 3600);
const STALL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct PassphraseFlags {
    /// Read the passphrase from this file [default: the variable TIDEWALL_BACKUP_PASSPHRASE]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct BackupFlags {
    /// It is replaced only once the new backup is whole
    file: PathBuf,
    /// Do not encrypt it, though it holds the keys of the whole fleet
    #[arg(long, conflicts_with = "passphrase_file")]
    plain: bool,
    #[command(flatten)]
    passphrase: PassphraseFlags,
    /// Accepted for scripts; it never asks
    #[arg(long, short, hide = true)]
    yes: bool,
}

#[derive(Args)]
pub struct RestoreFlags {
    /// Let the backup's tokens work again, also any that you have revoked since
    #[arg(long)]
    keep_tokens: bool,
    /// Make a new CA and new sealing keys, as a backup from before `cert rotate-ca` needs on a new
    /// host. Every node then needs a fresh join token
    #[arg(long, conflicts_with = "keep_tokens")]
    new_ca: bool,
    file: PathBuf,
    /// Only read it through, and say what it holds
    #[arg(long, alias = "dry-run")]
    check: bool,
    /// The coordinator's state folder [default: /var/lib/tidewall/coordinator]
    #[arg(long, value_name = "DIR", env = "TIDEWALL_COORDINATOR_STATE_DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    passphrase: PassphraseFlags,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

fn usable(passphrase: String) -> anyhow::Result<String> {
    ensure!(!passphrase.is_empty(), "the passphrase is empty");
    let limit = MAX_PASSPHRASE_BYTES;
    ensure!(passphrase.len() as u64 <= limit, "the passphrase is over the limit of {limit} bytes");
    Ok(passphrase)
}

fn given_passphrase(flags: &PassphraseFlags) -> anyhow::Result<Option<String>> {
    let bytes = match (&flags.passphrase_file, std::env::var_os(PASSPHRASE_VARIABLE)) {
        (Some(file), _) => input::read_up_to(file, MAX_PASSPHRASE_BYTES)
            .with_context(|| format!("cannot read {}", file.display()))?,
        (None, Some(text)) => text.into_encoded_bytes(),
        (None, None) => return Ok(None),
    };
    let text = String::from_utf8(bytes).map_err(|_| anyhow!("the passphrase is not UTF-8"))?;
    usable(text.trim_end_matches(['\r', '\n']).into()).map(Some)
}

fn ask_passphrase(prompt: &str) -> anyhow::Result<String> {
    let terminal = console::Term::stderr();
    ensure!(
        terminal.is_term() && std::io::stdin().is_terminal(),
        "it needs a passphrase, and there is no terminal to ask on; pass --passphrase-file or set \
         {PASSPHRASE_VARIABLE}"
    );
    terminal.write_str(prompt)?;
    usable(terminal.read_secure_line()?)
}

fn new_passphrase(flags: &BackupFlags) -> anyhow::Result<Option<String>> {
    if flags.plain {
        return Ok(None);
    } else if let Some(given) = given_passphrase(&flags.passphrase)? {
        return Ok(Some(given));
    }
    let first = ask_passphrase("Passphrase: ")
        .context("a backup holds the fleet's keys, so it is encrypted unless you pass --plain")?;
    ensure!(first == ask_passphrase("Once more: ")?, "the two passphrases differ");
    Ok(Some(first))
}

/// `passphrase` is asked for if it is needed and absent, and dropped if it is not needed.
fn open(path: &Path, passphrase: &mut Option<String>) -> anyhow::Result<Box<dyn Read>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    if !file.fill_buf()?.starts_with(MAGIC) {
        *passphrase = None;
        return Ok(Box::new(file));
    }
    file.consume(MAGIC.len());
    let known = passphrase.take().map_or_else(|| ask_passphrase("Passphrase: "), Ok)?;
    Ok(Box::new(Decrypting::new(file, passphrase.insert(known))?))
}

async fn download(mut response: Response, out: &mut impl Write) -> anyhow::Result<()> {
    let cut_off = |why: &str| anyhow!("the backup was cut off ({why}); see the coordinator's log");
    loop {
        match tokio::time::timeout(STALL, response.chunk()).await {
            Ok(Ok(Some(chunk))) => out.write_all(&chunk)?,
            Ok(Ok(None)) => return Ok(()),
            Ok(Err(error)) => return Err(cut_off(&root_cause(&error))),
            Err(_) => return Err(cut_off("timed out")),
        }
    }
}

fn describe(summary: &Summary, output: Output) {
    output.say(format_args!(
        "Fleet {}, as of {}: {}, {}, {}, and {}.",
        summary.fleet,
        summary.created_at,
        counted(summary.node_count, "node"),
        counted(summary.service_count, "service"),
        counted(summary.artifact_count, "artifact"),
        joined(&summary.keys, ", ")
    ));
    for digest in &summary.missing_artifacts {
        output.say(format_args!("warning: the coordinator lacked artifact {}", digest.short()));
    }
}

/// Only an empty file or an earlier backup, so that a slip of the hand destroys nothing.
fn may_be_replaced(path: &Path) -> bool {
    let mut start = Vec::new();
    match File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)) {
        Ok(0) => true,
        Ok(_) => start.starts_with(MAGIC) || start.starts_with(backup::MANIFEST.as_bytes()),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    }
}

pub async fn take(
    connection: &Connection,
    flags: BackupFlags,
    output: Output,
) -> Result<(), Failure> {
    let mut passphrase = new_passphrase(&flags).map_err(Failure::bad_input)?;
    let path = flags.file.canonicalize().unwrap_or(flags.file);
    let cannot_write = || format!("cannot write {}", path.display());
    let folder = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let begin = || {
        let is_special = path.symlink_metadata().is_ok_and(|old| !old.is_file());
        ensure!(!is_special, "it is not a regular file");
        ensure!(may_be_replaced(&path), "it exists, and is not a backup");
        Ok(tempfile::Builder::new().prefix(".tidewall-backup-").tempfile_in(folder)?)
    };
    let mut draft = begin().with_context(cannot_write).map_err(Failure::bad_input)?;

    let response = connection.execute(GetBackup::request().timeout(LONGEST_DOWNLOAD)).await?;
    let write = async {
        match &passphrase {
            None => download(response, &mut draft).await?,
            Some(passphrase) => {
                let mut out = Encrypting::new(&mut draft, passphrase)?;
                download(response, &mut out).await?;
                out.finish()?;
            }
        }
        draft.as_file().sync_data()?;
        let summary = open(draft.path(), &mut passphrase).and_then(backup::check);
        let summary = summary.context("what the coordinator sent does not read back")?;
        draft.persist(&path).map_err(|error| error.error)?;
        files::disk::sync_dir(folder)?;
        anyhow::Ok(summary)
    };
    let summary = write.await.with_context(cannot_write)?;
    describe(&summary, output);
    output.say(match passphrase {
        Some(_) => format!("{} is written, checked and encrypted.", path.display()),
        None => format!(
            "{} is written and checked. It is not encrypted: whoever reads it controls the fleet.",
            path.display()
        ),
    });
    let (file, encrypted) = (path.to_string_lossy(), passphrase.is_some());
    output.document(&json!({ "file": file, "encrypted": encrypted, "backup": summary }));
    Ok(())
}

fn list_credentials(summary: &Summary, output: Output) {
    let row = |it: &backup::BackedUpCredential| {
        let expiry = it.expires_at.map_or("renews itself".into(), |at| at.to_string());
        vec![it.kind.to_string(), printable(&it.name), expiry, printable(&it.grants)]
    };
    let rows = summary.credentials.iter().map(row).collect();
    output.say(
        "\nIt holds these credentials. A restore revives the certificates, and the tokens only with --keep-tokens:\n",
    );
    output.say(table(&["KIND", "NAME", "EXPIRES", "GRANTS"], rows) + "\n");
}

pub fn restore(flags: RestoreFlags, output: Output) -> Result<(), Failure> {
    let mut passphrase = given_passphrase(&flags.passphrase).map_err(Failure::bad_input)?;
    let summary = open(&flags.file, &mut passphrase)
        .and_then(backup::check)
        .with_context(|| format!("cannot use {}", flags.file.display()))
        .map_err(Failure::bad_input)?;
    describe(&summary, output);
    list_credentials(&summary, output);
    let mut document =
        json!({ "backup": summary, "encrypted": passphrase.is_some(), "restored": false });
    if flags.check {
        output.say("The backup is whole. Nothing was changed.");
        output.document(&document);
        return Ok(());
    }

    let dir = flags.state_dir.unwrap_or_else(|| coordinator::Settings::default().state_dir);
    if !flags.yes {
        let aside = if backup::holds_a_fleet(&dir) { ", and set its state aside" } else { "" };
        confirm(&format!("Restore into {}{aside}?", dir.display()), output)?;
    }
    let tokens = if flags.keep_tokens { backup::Tokens::Kept } else { backup::Tokens::Dropped };
    let options = backup::Options { tokens, wants_new_ca: flags.new_ca };
    let restored =
        open(&flags.file, &mut passphrase).and_then(|input| backup::restore(input, &dir, options));
    let Restored { set_aside: aside, keys } =
        restored.with_context(|| format!("cannot restore into {}", dir.display()))?;
    match keys {
        RestoredKeys::Backup => {}
        RestoredKeys::Folder => output.say(
            "The backup is from before a `cert rotate-ca`. The folder's later keys stay, so no \
             certificate in the backup works again.",
        ),
        RestoredKeys::New => output.say(
            "The fleet has a new CA, so no certificate in the backup works again. Before you resume, \
             run `tidewall join` on each node, with a token from `tidewall token create`.",
        ),
    }
    if !flags.keep_tokens || keys != RestoredKeys::Backup {
        output.say("Its tokens were dropped; make new ones with `tidewall token create`.");
    }
    if let Some(aside) = &aside {
        output.say(format_args!("The earlier state is in {}.", aside.display()));
    }
    output.say(format_args!(
        "Restored into {}. Start the coordinator: it changes nothing until `tidewall resume` with \
         --adopt or --enforce.",
        dir.display()
    ));
    document["restored"] = true.into();
    document["keys"] = json!(keys);
    document["state_dir"] = dir.to_string_lossy().into();
    document["set_aside"] = json!(aside.map(|aside| aside.to_string_lossy().into_owned()));
    output.document(&document);
    Ok(())
}
