//! What HAProxy's socket can change besides servers, maps and certificates: its limits, its
//! listeners and its ACLs. No render lists them, so a worker is compared with how it began.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;

use super::session::Session;
use super::survey::{self, StatsOf};

/// Each field of `show info`, with the command that sets it.
const LIMITS: [(&str, &str); 4] = [
    ("Maxconn", "set maxconn global"),
    ("ConnRateLimit", "set rate-limit connections global"),
    ("SessRateLimit", "set rate-limit sessions global"),
    ("SslRateLimit", "set rate-limit ssl-sessions global"),
];
/// It has few connections by design.
const EXPORTER: &str = "exporter";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunables {
    /// By the command that sets each.
    limits: BTreeMap<String, u64>,
    /// The frontends that listen.
    open: Vec<String>,
    /// The patterns of each ACL that the configuration spells out, by its number.
    acls: BTreeMap<u64, Digest>,
}

/// The part that is cheap to read.
pub struct GlobalLimits {
    tunables: Tunables,
    pub is_full: bool,
}

impl GlobalLimits {
    pub async fn read(session: &mut Session) -> anyhow::Result<Self> {
        let info = session.ask("show info").await?;
        let field = |name: &str| {
            info.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse::<u64>().ok())
        };
        let mut tunables = Tunables::default();
        tunables.limits.extend(
            LIMITS.iter().filter_map(|(name, command)| Some((command.to_string(), field(name)?))),
        );
        let mut is_full =
            field("CurrConns").zip(field("Maxconn")).is_some_and(|(now, most)| now >= most);
        let columns = ["pxname", "status", "scur", "slim"];
        for [name, status, now, most] in
            survey::stats(session, None, StatsOf::Frontends, columns).await?
        {
            let (Ok(now), Ok(most)) = (now.parse::<u64>(), most.parse::<u64>()) else { continue };
            is_full |= now >= most && name != EXPORTER;
            tunables.limits.insert(format!("set maxconn frontend {name}"), most);
            if status == "OPEN" || status == "FULL" {
                tunables.open.push(name);
            }
        }
        Ok(Self { tunables, is_full })
    }
}

async fn acls(session: &mut Session) -> anyhow::Result<BTreeMap<u64, Digest>> {
    let listing = session.ask("show acl").await?;
    let numbers: Vec<u64> =
        listing.lines().filter_map(|line| line.split_once(" () ")?.0.parse().ok()).collect();
    let questions: Vec<_> = numbers.iter().map(|number| format!("show acl #{number}")).collect();
    // Each line starts with the pattern's address in memory.
    let digest = |patterns: String| {
        Digest::of_json(
            &patterns.lines().filter_map(|line| Some(line.split_once(' ')?.1)).collect::<Vec<_>>(),
        )
    };
    Ok(numbers
        .into_iter()
        .zip(session.ask_all(&questions).await?.into_iter().map(digest))
        .collect())
}

impl Tunables {
    pub async fn read(session: &mut Session) -> anyhow::Result<Self> {
        Ok(Self { acls: acls(session).await?, ..GlobalLimits::read(session).await?.tunables })
    }

    /// The commands that would put these back.
    pub fn repairs(&self, GlobalLimits { tunables: now, .. }: &GlobalLimits) -> Vec<String> {
        let closed = self.open.iter().filter(|name| !now.open.contains(name));
        let changed =
            self.limits.iter().filter(|(command, value)| now.limits.get(*command) != Some(value));
        (closed.map(|name| format!("enable frontend {name}")))
            .chain(changed.map(|(command, value)| format!("{command} {value}")))
            .collect()
    }

    /// Returns the commands that it took. It fails if only a reload can do it.
    pub async fn restore(&self, session: &mut Session) -> anyhow::Result<Vec<String>> {
        let repairs = self.repairs(&GlobalLimits::read(session).await?);
        if !repairs.is_empty() {
            session.ask_all(&repairs).await?;
            // Someone may have changed another meanwhile, which the next round finds.
            let left = self.repairs(&GlobalLimits::read(session).await?);
            if let Some(command) = left.iter().find(|it| repairs.contains(it)) {
                anyhow::bail!("`{command}` has no effect");
            }
        }
        let now = acls(session).await?;
        for (number, patterns) in &self.acls {
            // One goes with its backend.
            ensure!(
                now.get(number).is_none_or(|now| now == patterns),
                "ACL #{number} has been changed"
            );
        }
        Ok(repairs)
    }
}
