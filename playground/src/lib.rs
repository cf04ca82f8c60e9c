//! `tidewall diff` for a web page. `make playground` builds it as WebAssembly.

mod exports;

use std::collections::BTreeSet;
use std::fmt::Display;

use planner::views::offline::OfflineDiff;
use serde::Deserialize;
use serde_json::{Value, json};
use shared::base::digest::Digest;
use shared::base::proxy_text::FileKind;
use shared::base::text::{Invalid, quoted};
use shared::base::units::Size;
use shared::fleet_file::{self, Attachments, FileError, NoAttachments, Vars};
use shared::haproxy::render::Render;
use shared::spec::edge::Certificate;
use shared::spec::service::Artifact;
use shared::spec::traffic::CaBundle;

#[derive(Deserialize)]
struct Question {
    old: String,
    new: String,
    haproxy_version: String,
    /// `NAME=VALUE`, with spaces between them.
    vars: String,
}

/// A page has no files. A proxy never sees what is in an artifact, so its path can stand for it.
struct PathsOnly;

impl Attachments for PathsOnly {
    fn artifact(&mut self, path: &str) -> Result<Artifact, Invalid> {
        Ok(Artifact { digest: Digest::of(path), size: Size(0) })
    }

    fn certificate(&mut self, chain: &str, key: Option<&str>) -> Result<Certificate, Invalid> {
        NoAttachments.certificate(chain, key)
    }

    fn ca_bundle(&mut self, path: &str) -> Result<CaBundle, Invalid> {
        NoAttachments.ca_bundle(path)
    }

    fn file(&mut self, path: &str, limit: Size) -> Result<Vec<u8>, Invalid> {
        NoAttachments.file(path, limit)
    }
}

fn error(message: impl Display) -> Value {
    json!({ "error": { "message": message.to_string() } })
}

fn file_error(at: FileError) -> Value {
    json!({ "error": { "message": at.to_string(), "file": at.file, "excerpt": at.excerpt } })
}

fn answer(question: &[u8]) -> Value {
    serde_json::from_slice(question).map_err(error).and_then(compare).unwrap_or_else(|error| error)
}

fn compare(question: Question) -> Result<Value, Value> {
    let pair = |text: &str| match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(error(format_args!("write the variable {} as NAME=VALUE", quoted(text)))),
    };
    let vars: Vars = question.vars.split_whitespace().map(pair).collect::<Result<_, _>>()?;
    let read = |name, text: &str| {
        fleet_file::read(name, text.as_bytes(), &vars, &mut PathsOnly).map_err(file_error)
    };
    let (old, new) = (read("old.toml", &question.old)?, read("new.toml", &question.new)?);
    let version = question.haproxy_version.parse().map_err(error)?;
    let diff = OfflineDiff::between(&old, &new, version).map_err(error)?;
    let ops: Vec<_> = diff.decision.ops.iter().map(ToString::to_string).collect();
    let files = files([diff.before.as_deref(), Some(&diff.after)]);
    Ok(json!({ "diff": diff.document(), "ops": ops, "files": files }))
}

/// Each file that HAProxy reads, with its text in either render.
fn files(renders: [Option<&Render>; 2]) -> Vec<Value> {
    let names = renders.iter().flatten().flat_map(|render| render.files().keys());
    let names: BTreeSet<_> = names.filter(|name| name.kind() != FileKind::Structure).collect();
    let file = |name| {
        let [before, after] = renders.map(|render| Some(render?.files().get(name)?.text()));
        json!({ "name": name, "before": before, "after": after })
    };
    names.into_iter().map(file).collect()
}
