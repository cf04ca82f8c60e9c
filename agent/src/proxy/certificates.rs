//! Certificates, CA files and crt-lists in a worker: loading them, and reading them back.

use std::collections::BTreeSet;

use anyhow::Context;
use shared::base::proxy_text::{FileKind, FileName};
use shared::haproxy::crt_list;
use shared::haproxy::op::Op;
use shared::haproxy::render::{Inventory, Render};
use shared::spec::traffic::is_bare_pem;
use transport::pki::site_certificate::fingerprints;

use super::session::{Session, SocketCommand};

/// What HAProxy's commands call that kind of file.
fn store_of(name: &FileName) -> &'static str {
    if name.kind() == FileKind::CaFile { "ca-file" } else { "cert" }
}

/// Sets a certificate or CA file in one transaction, which never stays open.
pub async fn load(session: &mut Session, name: &FileName, render: &Render) -> anyhow::Result<()> {
    let (store, path) = (store_of(name), name.path());
    let pem = render.files().get(name).map(|file| file.text()).filter(|pem| is_bare_pem(pem));
    let pem = pem.with_context(|| format!("the render has no {name} in plain PEM"))?;

    // With another file's transaction open, 2.6 would write this payload into that file.
    let listing = session.ask(&format!("show ssl {store}")).await?;
    let open = listing.lines().filter_map(|line| line.strip_prefix('*')?.split(' ').next());
    let mut preparation: Vec<_> = open.map(|path| format!("abort ssl {store} {path}")).collect();
    // It is refused, harmlessly, if the store exists.
    preparation.push(format!("new ssl {store} {path}"));
    session.ask_all(&preparation).await?;

    let set = SocketCommand {
        line: format!("set ssl {store} {path} <<\n{pem}"),
        success: "ransaction created",
    };
    let commit = SocketCommand { line: format!("commit ssl {store} {path}"), success: "Success!" };
    let result = async {
        session.run(&[set]).await?;
        session.run(&[commit]).await
    };
    let result = result.await;
    if result.is_err() {
        session.ask(&format!("abort ssl {store} {path}")).await?;
    }
    result
}

pub async fn inventory(session: &mut Session) -> anyhow::Result<Inventory> {
    let listings =
        session.ask_all(&["show ssl cert", "show ssl ca-file", "show ssl crt-list"]).await?;
    // A CA file's line goes on with a count of its certificates.
    let file = |line: &str| FileName::from_path(line.split(' ').next()?);
    Ok(listings.iter().flat_map(|listing| listing.lines()).filter_map(file).collect())
}

/// The ops that would make the worker's files of these kinds equal to the render's.
pub async fn differences(
    session: &mut Session,
    render: &Render,
    inventory: &Inventory,
    in_scope: impl Fn(&FileName) -> bool,
) -> anyhow::Result<Vec<Op>> {
    let mut ops = Vec::new();
    let stores = render.files_of(FileKind::Certificate).chain(render.files_of(FileKind::CaFile));
    let stores: Vec<_> = stores.filter(|(name, _)| in_scope(name)).collect();
    let questions: Vec<_> = stores
        .iter()
        .map(|(name, _)| format!("show ssl {} {}", store_of(name), name.path()))
        .collect();
    for ((name, file), listing) in stores.into_iter().zip(session.ask_all(&questions).await?) {
        let present: BTreeSet<_> =
            listing.lines().filter_map(|line| line.strip_prefix("SHA1 FingerPrint: ")).collect();
        let (wanted, file) = (fingerprints(file.text()), name.clone());
        let is_present = |print: &String| present.contains(print.as_str());
        // Of a chain, HAProxy gives only the first certificate's fingerprint.
        if name.kind() == FileKind::Certificate && !wanted.first().is_some_and(is_present) {
            ops.push(Op::CertSet { file });
        } else if name.kind() == FileKind::CaFile && !wanted.iter().all(is_present) {
            ops.push(Op::CaSet { file });
        }
    }
    let lists = render
        .files_of(FileKind::CrtList)
        .filter(|(name, _)| inventory.contains(*name) && in_scope(name));
    for (name, file) in lists {
        let present = session.ask(&format!("show ssl crt-list {}", name.path())).await?;
        ops.extend(
            crt_list::edits(name, &present, file.text())
                .with_context(|| format!("the worker's {name} has been edited"))?,
        );
    }
    let unwanted = |name: &&FileName| {
        name.kind() == FileKind::Certificate
            && in_scope(name)
            && !render.files().contains_key(*name)
    };
    ops.extend(inventory.iter().filter(unwanted).map(|name| Op::CertDel { file: name.clone() }));
    Ok(ops)
}
