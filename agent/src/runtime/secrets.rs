//! Fills a replica's secrets into its environment and its files, and keeps them out of its log.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::Context;
use shared::base::url;
use shared::spec::secret::{EnvPiece, Opaque, Piece, SecretName};
use shared::wire::replica::WantedReplica;
use shared::wire::workload::Deliveries;

/// Shorter ones would be found in every other line.
const SHORTEST_HIDDEN: usize = 4;

fn value_of<'a>(secrets: &'a Deliveries, name: &SecretName) -> anyhow::Result<&'a Opaque> {
    let value = secrets.get(name).and_then(|delivery| delivery.value.as_ref());
    value.with_context(|| format!("the coordinator could not give the node the secret {name}"))
}

pub fn text_of<'a>(secrets: &'a Deliveries, name: &SecretName) -> anyhow::Result<&'a str> {
    let text = value_of(secrets, name)?.as_text();
    text.with_context(|| format!("the secret {name} is not text, so it can only be a file"))
}

/// The whole of it, with the secrets filled in.
pub fn environment(replica: &WantedReplica) -> anyhow::Result<BTreeMap<String, String>> {
    let mut env = replica.env.clone();
    for (name, pieces) in &replica.secret_env {
        let texts = pieces.iter().map(|piece| match piece {
            EnvPiece::Text(text) => Ok(text.to_string()),
            EnvPiece::Secret(secret) => text_of(&replica.secrets, secret).map(String::from),
            EnvPiece::SecretInUrl(secret) => text_of(&replica.secrets, secret).map(url::encode),
            EnvPiece::Sealed(_) => {
                anyhow::bail!("the coordinator could not unseal {name}; apply its `env_file` again")
            }
        });
        env.insert(name.clone(), texts.collect::<anyhow::Result<_>>()?);
    }
    Ok(env)
}

/// Each line of each secret, also as it is in a URL, the longest first.
pub fn to_hide(replica: &WantedReplica) -> Vec<String> {
    let values = replica.secrets.values().filter_map(|it| it.value.as_ref()?.as_text());
    // Those of an `env_file`. Hiding each `true` and `info` would ruin the log.
    let env = environment(replica).unwrap_or_default();
    let sealed = replica
        .secret_env
        .iter()
        .filter(|(_, pieces)| pieces.iter().all(|it| matches!(it, EnvPiece::Text(_))));
    let sealed = sealed.filter_map(|(name, _)| {
        env.get(name).filter(|value| shared::spec::secret::is_secret(name, value))
    });
    let lines = values.chain(sealed.map(String::as_str)).flat_map(str::lines).map(str::trim);
    let spellings =
        lines.filter(|it| it.len() >= SHORTEST_HIDDEN).flat_map(|it| [it.into(), url::encode(it)]);
    let mut lines: Vec<String> = spellings.collect();
    lines.dedup();
    lines.sort_by_key(|line| std::cmp::Reverse(line.len()));
    lines
}

pub fn write_file(
    path: &Path,
    content: &Piece,
    secrets: &Deliveries,
    mode: u32,
) -> anyhow::Result<()> {
    let bytes = match content {
        Piece::Text(text) => text.as_bytes(),
        Piece::Secret(name) => &value_of(secrets, name)?.0,
        Piece::Shipped(_) => anyhow::bail!("only a container can have a shipped file"),
    };
    let _ = fs::remove_file(path);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(bytes)?;
    Ok(file.set_permissions(Permissions::from_mode(mode))?)
}
