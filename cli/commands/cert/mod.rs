//! `tidewall cert`.

mod administrators;
mod issue;
mod rotate;

use clap::Subcommand;
use console::style;
use serde_json::json;
use shared::api::certificates::{CertificateState, CertificateStatus};
use shared::base::text::joined;
use shared::spec::route::Host;
use transport::routes::coordinator::RenewHostCertificate;

use crate::change::ChangeFlags;
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::output::table::{note, or_dash, table};

const MOST_SHOWN: usize = 12;

#[derive(Subcommand)]
pub enum CertCommand {
    /// List the proxies' certificates, with their expiry and what is wrong with them
    Ls,
    /// Write an administrator's certificate and key to a folder, for curl and for this program
    Issue(issue::IssueFlags),
    /// List the administrators that have, or had, certificates
    Admins,
    /// Make every certificate that an administrator has now stop working
    Revoke {
        administrator: shared::base::ids::TokenName,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Replace the fleet's CA and the keys that seal its secrets, or go on with that
    RotateCa {
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Order a host's automatic certificate now, even during the pause after a failure
    Renew {
        host: Host,
        /// Accepted for scripts; it never asks
        #[arg(long, short, hide = true)]
        yes: bool,
    },
}

pub async fn run(
    connection: &Connection,
    command: CertCommand,
    output: Output,
) -> Result<(), Failure> {
    match command {
        CertCommand::Ls => {
            let all = connection.status().await?.certificates;
            output.say(if all.is_empty() { "No certificates.".into() } else { full_table(&all) });
            output.document(&json!({ "certificates": all }));
        }
        CertCommand::Issue(flags) => issue::run(connection, flags, output).await?,
        CertCommand::Admins => administrators::list(connection, output).await?,
        CertCommand::Revoke { administrator, .. } => {
            administrators::revoke(connection, administrator, output).await?
        }
        CertCommand::RotateCa { flags } => rotate::run(connection, &flags, output).await?,
        CertCommand::Renew { host, .. } => {
            let certificate = connection.execute(RenewHostCertificate::request(&host)).await?;
            output.say(format_args!(
                "A certificate for {host} is being ordered. `tidewall cert ls` shows how that goes."
            ));
            output.document(&certificate);
        }
    }
    Ok(())
}

/// Those in trouble, then those that expire first.
pub fn summary_table(certificates: &[CertificateStatus]) -> String {
    if certificates.len() <= MOST_SHOWN {
        return full_table(certificates);
    }
    let mut sorted = certificates.to_vec();
    sorted.sort_by_key(|it| (it.problem.is_none(), it.expires_at));
    let more = sorted.split_off(MOST_SHOWN).len();
    format!("{}\nand {more} more: `tidewall cert ls`", full_table(&sorted))
}

fn full_table(certificates: &[CertificateStatus]) -> String {
    let mut rows = Vec::new();
    for certificate in certificates {
        let state = match certificate.state {
            CertificateState::Valid => style(certificate.state).green(),
            CertificateState::Pending => style(certificate.state).yellow(),
            CertificateState::Expired => style(certificate.state).red(),
        };
        let more = if certificate.hosts.len() > 3 { ", …" } else { "" };
        rows.push(vec![
            format!("{}{more}", joined(certificate.hosts.iter().take(3), ", ")),
            certificate.source.to_string(),
            state.to_string(),
            or_dash(certificate.expires_at),
            or_dash(certificate.renews_at),
        ]);
        let count = certificate.failure_count;
        let failures = shared::base::text::counted(count as usize, "failure");
        rows.extend(certificate.problem.iter().map(|why| note(format!("{failures}; last, {why}"))));
        rows.extend(certificate.wait.iter().map(|wait| note(format!("waiting for {wait}"))));
    }
    table(&["CERTIFICATE", "SOURCE", "STATE", "EXPIRES", "NEXT ORDER"], rows)
}
