//! The shared `credentials` and `config` files.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use aws_credential_types::Credentials;
use shared::base::text::{decode_lossy, quoted};

use crate::aws::AwsEnvironment;

/// Each makes a profile stand for another identity than that of its keys, if it has any.
const UNSUPPORTED: [&str; 5] =
    ["role_arn", "sso_session", "sso_start_url", "web_identity_token_file", "login_session"];

type Properties = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProfileFile {
    Config,
    Credentials,
}

impl ProfileFile {
    fn path(self, environment: &AwsEnvironment) -> Option<PathBuf> {
        let (variable, default) = match self {
            Self::Config => ("AWS_CONFIG_FILE", "~/.aws/config"),
            Self::Credentials => ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        };
        let path = environment.get(variable).unwrap_or(default);
        match path.strip_prefix("~/") {
            Some(rest) => Some(Path::new(environment.get("HOME")?).join(rest)),
            None => Some(path.into()),
        }
    }

    fn is_heading_of(self, heading: &str, profile: &str) -> bool {
        match (self, heading.split_once(char::is_whitespace)) {
            (Self::Config, Some((kind, name))) => kind == "profile" && name.trim() == profile,
            (Self::Config, None) => heading == "default" && profile == "default",
            (Self::Credentials, _) => heading == profile,
        }
    }
}

/// `None` if the profile has no keys, as one that only sets a region has not.
pub async fn read(
    chosen: Option<&str>,
    environment: &AwsEnvironment,
) -> anyhow::Result<Option<Credentials>> {
    let chosen = chosen.or(environment.get("AWS_PROFILE"));
    let name = chosen.unwrap_or("default");
    let mut profile: Option<Properties> = None;
    // The later file wins.
    for file in [ProfileFile::Config, ProfileFile::Credentials] {
        let Some(path) = file.path(environment) else { continue };
        let bytes = match tokio::fs::read(&path).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                continue;
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Some(properties) = section(&decode_lossy(&bytes), file, name) {
            profile.get_or_insert_default().extend(properties);
        }
    }
    let Some(profile) = profile else {
        ensure!(chosen.is_none(), "AWS's shared files have no profile {}", quoted(name));
        return Ok(None);
    };
    keys_of(&profile).with_context(|| format!("cannot use the AWS profile {}", quoted(name)))
}

fn keys_of(profile: &Properties) -> anyhow::Result<Option<Credentials>> {
    let get = |key: &str| profile.get(key).map(String::as_str).filter(|value| !value.is_empty());
    if let Some(key) = UNSUPPORTED.into_iter().find(|key| get(key).is_some()) {
        bail!("{key} is not supported");
    }
    let names = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    let keys = super::from_keys(names, get)?;
    ensure!(
        keys.is_some() || get("credential_process").is_none(),
        "credential_process is not supported"
    );
    Ok(keys)
}

fn section(text: &str, file: ProfileFile, profile: &str) -> Option<Properties> {
    let mut found: Option<Properties> = None;
    let mut inside = false;
    let mut last_indent = None;
    for whole in text.lines() {
        let line = without_comment(whole).trim();
        let indent = whole.len() - whole.trim_start().len();
        if let Some(heading) = line.strip_prefix('[') {
            let heading = heading.split(']').next().unwrap_or_default();
            inside = file.is_heading_of(heading.trim(), profile);
            last_indent = None;
            if inside {
                found.get_or_insert_default();
            }
        } else if let Some((key, value)) = line.split_once('=')
            && inside
            // A line that is indented further belongs to the property above it.
            && last_indent.is_none_or(|last| indent <= last)
        {
            last_indent = Some(indent);
            found.get_or_insert_default().insert(key.trim().to_lowercase(), value.trim().into());
        }
    }
    found
}

/// A comment starts a line, or follows white space.
fn without_comment(line: &str) -> &str {
    let mut before_marks = line.match_indices(['#', ';']).map(|(at, _)| &line[..at]);
    before_marks.find(|text| text.is_empty() || text.ends_with([' ', '\t'])).unwrap_or(line)
}
