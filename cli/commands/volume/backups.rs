//! `tidewall volume backup` and `backups`, and finding the backup to restore.

use std::time::Duration;

use serde_json::json;
use shared::api::backups::{BackupQuery, BackupStatus, StoredBackup, StoredBackups};
use shared::base::ids::ServiceName;
use shared::base::text::{joined, printable};
use shared::spec::backup::Subject;
use shared::spec::volume::SlotId;
use shared::wire::copy::BackupId;
use transport::client::UNTIMED;
use transport::routes::coordinator::{GetStatus, ListBackups, RequestBackups, StopBackups};

use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::table::table;
use crate::output::{Output, ago};

const POLL: Duration = Duration::from_millis(250);
/// A backup goes on under a coordinator that restarts, or under the next.
const PATIENCE: Duration = Duration::from_secs(60);

fn outcome(
    BackupStatus { subject, failure, last_good, .. }: &BackupStatus,
) -> Result<String, String> {
    match (failure, last_good) {
        (None, Some(it)) => {
            let unpruned = it.prune_problem.as_ref().map(|why| format!("; not pruned: {why}"));
            let (id, unpruned) = (it.id.short(), unpruned.unwrap_or_default());
            let empty =
                if it.size.0 == 0 { "; its program has written nothing to disk" } else { "" };
            Ok(format!(
                "{subject}: backed up as {id} ({}, {} new){empty}{unpruned}",
                it.size, it.added
            ))
        }
        (why, _) => Err(format!(
            "{subject}: {}",
            why.as_deref().unwrap_or("[backup] has changed meanwhile")
        )),
    }
}

pub async fn make(
    connection: &Connection,
    service: Option<ServiceName>,
    output: Output,
) -> Result<(), Failure> {
    let mut awaited = connection.execute(RequestBackups::request(&BackupQuery { service })).await?;
    output.say(format_args!("Backing up {}.", joined(awaited.iter().map(|it| &it.subject), ", ")));
    let (mut ended, mut failures) = (Vec::new(), Vec::new());
    while !awaited.is_empty() {
        tokio::time::sleep(POLL).await;
        let all = connection.execute_within(PATIENCE, GetStatus::request()).await?.backups;
        for before in std::mem::take(&mut awaited) {
            match all.iter().find(|it| it.subject == before.subject) {
                None => failures.push(format!("{}: it is no longer backed up", before.subject)),
                Some(now) if now.ended > before.begun => {
                    outcome(now)
                        .map_or_else(|why| failures.push(why), |it| output.say(printable(&it)));
                    ended.push(now.clone());
                }
                Some(now) => {
                    if let Some(wait) = now.wait.as_ref().filter(|_| now.wait != before.wait) {
                        output.say(format_args!("{} waits for {wait}.", now.subject));
                    }
                    awaited.push(BackupStatus { wait: now.wait.clone(), ..before });
                }
            }
        }
    }
    let document = json!({ "backups": ended });
    if !failures.is_empty() {
        let lines = joined(failures.iter().map(|it| printable(it)), "\n");
        return Err(Failure::new("backup_failed", "the backup failed")
            .with_details(lines)
            .within(document));
    }
    output.document(&document);
    Ok(())
}

pub async fn stop(
    connection: &Connection,
    service: Option<ServiceName>,
    output: Output,
) -> Result<(), Failure> {
    connection.execute(StopBackups::request(&BackupQuery { service })).await?;
    output.say("Stopped. The schedule goes on.");
    output.document(&json!({}));
    Ok(())
}

async fn stored(
    connection: &Connection,
    service: Option<ServiceName>,
) -> Result<StoredBackups, Failure> {
    Ok(connection.execute(ListBackups::request(&BackupQuery { service }).timeout(UNTIMED)).await?)
}

pub async fn list(
    connection: &Connection,
    service: Option<ServiceName>,
    output: Output,
) -> Result<(), Failure> {
    let StoredBackups { backups, problems } = stored(connection, service).await?;
    let row = |it: &StoredBackup| {
        let content = match it.subject {
            Subject::Coordinator => "its state".into(),
            Subject::Slot(_) if it.volumes.is_empty() => "a dump".into(),
            Subject::Slot(_) => joined(&it.volumes, ", "),
        };
        let content = if it.is_own { content } else { format!("{content} (not by this fleet)") };
        vec![it.id.short().into(), it.subject.to_string(), it.at.to_string(), ago(it.at), content]
    };
    if !backups.is_empty() {
        output.say(table(&["ID", "OF", "AT", "AGE", "HOLDS"], backups.iter().map(row).collect()));
    } else if problems.is_empty() {
        output.say("No backups.");
    }
    let document = json!({ "backups": backups });
    if !problems.is_empty() {
        let lines = joined(problems.iter().map(|(subject, why)| format!("{subject}: {why}")), "\n");
        return Err(Failure::new("unreadable_repository", "some backups cannot be listed")
            .with_details(lines)
            .within(document));
    }
    output.document(&document);
    Ok(())
}

/// With no `id`, the newest that this fleet has made.
pub async fn find(
    connection: &Connection,
    slot: &SlotId,
    id: Option<BackupId>,
) -> Result<StoredBackup, Failure> {
    // The coordinator may spell the service otherwise.
    let is_own = |subject: &Subject| subject.slot().is_some_and(|it| it.slot == slot.slot);
    let StoredBackups { mut backups, problems } =
        stored(connection, Some(slot.service.clone())).await?;
    if let Some((_, why)) = problems.iter().find(|(other, _)| is_own(other)) {
        return Err(Failure::new("unreadable_repository", why));
    }
    backups.retain(|it| is_own(&it.subject));
    let listing = format!("`tidewall volume backups {}`", slot.service);
    let why = match &id {
        _ if backups.is_empty() => format!("{slot} has no backup"),
        Some(id) => format!("{slot} has no backup {id}; {listing} lists them"),
        None => {
            format!("this fleet has made no backup of {slot}; give --from one that {listing} lists")
        }
    };
    backups
        .retain(|it| id.as_ref().map_or(it.is_own, |id| it.id.as_str().starts_with(id.as_str())));
    if let Some(id) = id.filter(|_| backups.len() > 1) {
        return Err(Failure::bad_input(format_args!("several backups of {slot} begin with {id}")));
    }
    backups.pop().ok_or_else(|| Failure::new("not_found", why))
}
