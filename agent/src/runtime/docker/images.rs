//! Gets images onto the node, and removes those that it got once nothing uses them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE, Engine};
use files::blobs::Blobs;
use files::disk::{self, Survives};
use futures_util::future::{ready, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shared::base::digest::Digest;
use shared::spec::image::{Image, ImageName};
use shared::wire::replica::WantedSet;
use shared::wire::workload::{Deliveries, Pull, Pulled};
use tokio::sync::watch;

use super::Docker;
use super::archive::{self, Part};
use crate::reports::Reporter;
use crate::runtime::secrets::text_of;
use crate::wanted::WantedReceiver;

const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(60);

/// An image that this agent brought. The file's time is that of its last use.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    reference: String,
    id: String,
    /// A name that came with its archive, and that Docker did not have before.
    brought_name: Option<String>,
    /// They stay as long as the image, so that its next version needs only those that differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    layers: Vec<Digest>,
}

#[derive(Clone)]
pub struct Images {
    socket: PathBuf,
    dir: PathBuf,
    blobs: Blobs,
    reporter: Reporter,
}

/// A name for it that can never come to mean other content.
fn reference(image: &Image, archive: Option<Digest>) -> Option<String> {
    match image {
        Image::Registry { name, digest, .. } => {
            Some(digest.map_or(name.to_string(), |digest| format!("{}@{digest}", name.untagged())))
        }
        Image::Shipped { .. } => Some(format!("tidewall-shipped:{}", archive?.hex())),
    }
}

async fn id_of(docker: &Docker, name: &str) -> anyhow::Result<Option<String>> {
    Ok(docker.inspect("images", name).await?.and_then(|it| Some(it["Id"].as_str()?.to_owned())))
}

impl Images {
    pub fn new(socket: &Path, state_dir: &Path, blobs: Blobs, reporter: Reporter) -> Self {
        Self { socket: socket.to_owned(), dir: state_dir.join("images"), blobs, reporter }
    }

    /// Made for each use, so that a node without containers has no client.
    pub fn docker(&self) -> anyhow::Result<Docker> {
        Docker::new(&self.socket)
    }

    fn receipt_file(&self, reference: &str) -> PathBuf {
        self.dir.join(Digest::of(reference).hex())
    }

    fn touch(&self, reference: &str) {
        let file = fs::File::open(self.receipt_file(reference));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub fn kept_layers(&self) -> impl Iterator<Item = Digest> {
        let files = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        files.filter_map(|file| disk::load(&file.path()).ok()?).flat_map(|it: Receipt| it.layers)
    }

    /// Returns Docker's id for it.
    pub async fn ensure(
        &self,
        image: &Image,
        archive: Option<Digest>,
        secrets: &Deliveries,
    ) -> anyhow::Result<String> {
        let reference = reference(image, archive).context("a shipped image needs an artifact")?;
        let (docker, file) = (self.docker()?, self.receipt_file(&reference));
        self.touch(&reference);
        // An archive can claim any tag, so a shipped image is known by its receipt alone.
        let known = match image {
            Image::Registry { .. } => Some(reference.clone()),
            Image::Shipped { .. } => disk::load(&file).ok().flatten().map(|it: Receipt| it.id),
        };
        if let Some(known) = known
            && let Some(id) = id_of(&docker, &known).await?
        {
            return Ok(id);
        }
        let mut brought_name = None;
        let layers: Vec<_> = image.layers().iter().map(|layer| layer.digest).collect();
        let name = match (image, archive) {
            (Image::Registry { name, login, .. }, _) => {
                let login = login.as_ref().map(|secret| text_of(secrets, secret));
                let login = match login.transpose()? {
                    Some(login) => Some(login.to_owned()),
                    None => transport::registry_login::find(name).await,
                };
                pull(&docker, &reference, name, login.as_deref()).await?;
                reference.clone()
            }
            (Image::Shipped { .. }, archive) => {
                let (blobs, archive) = (self.blobs.clone(), archive.context("it has no artifact")?);
                let layers = layers.clone();
                let parts = move || verified_parts(&blobs, &layers, archive);
                let parts = tokio::task::spawn_blocking(parts).await??;
                let known = names(&docker).await?;
                let name = load(&docker, parts, &reference).await?;
                brought_name = Some(name.clone()).filter(|name| !known.contains(name));
                name
            }
        };
        let id = id_of(&docker, &name).await?.context("Docker does not have it after all")?;
        disk::create_private_dir(&self.dir)?;
        let receipt = Receipt { reference, id: id.clone(), brought_name, layers };
        disk::save(&file, &receipt, Survives::Crash)?;
        Ok(id)
    }

    async fn pull_ahead(&self, pull: &Pull) -> Result<(), watch::error::RecvError> {
        if self.reporter.current().host.pulled.iter().any(|done| done.id == pull.id) {
            return Ok(());
        }
        let has_all = |blobs: &[Digest]| pull.artifacts().all(|it| blobs.contains(&it));
        self.reporter.watch().wait_for(|report| has_all(&report.workloads.blobs)).await?;
        let result = self.ensure(&pull.image, pull.artifact, &pull.secrets).await;
        let problem = result.err().map(|error| format!("{error:#}"));
        self.reporter.edit_host(|host| host.pulled.push(Pulled { id: pull.id.clone(), problem }));
        Ok(())
    }

    /// Carries out the pulls of each wanted set. One that is no longer wanted is dropped half-way.
    pub async fn pull_as_wanted(self, mut wanted: WantedReceiver) {
        let pulls_of = |set: &Option<Arc<WantedSet>>| {
            set.as_ref().map(|set| set.pulls.clone()).unwrap_or_default()
        };
        loop {
            let pulls = pulls_of(&wanted.borrow_and_update());
            self.reporter.edit_host(|host| {
                host.pulled.retain(|done| pulls.iter().any(|pull| pull.id == done.id))
            });
            let work = async {
                let _ = try_join_all(pulls.iter().map(|pull| self.pull_ahead(pull))).await;
                std::future::pending().await
            };
            tokio::select! {
                () = work => {}
                changed = wanted.wait_for(|set| pulls_of(set) != pulls) => if changed.is_err() {
                    return;
                },
            }
        }
    }

    pub async fn collect_unused(self, wanted: WantedReceiver, age: Duration) {
        loop {
            tokio::time::sleep((age / 2).clamp(Duration::from_millis(100), LONGEST_SWEEP_PAUSE))
                .await;
            let Some(set) = wanted.borrow().clone() else { continue };
            let of_replicas = set.replicas.iter().filter_map(|replica| {
                reference(&replica.container.as_ref()?.image, replica.artifact)
            });
            let of_pulls =
                set.pulls.iter().filter_map(|pull| reference(&pull.image, pull.artifact));
            let in_use: BTreeSet<_> = of_replicas.chain(of_pulls).collect();
            for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
                let Ok(Some(receipt)) = disk::load::<Receipt>(&entry.path()) else {
                    continue;
                };
                let idle = entry.metadata().and_then(|file| file.modified()).map(|at| at.elapsed());
                if in_use.contains(&receipt.reference) {
                    self.touch(&receipt.reference);
                } else if matches!(idle, Ok(Ok(idle)) if idle >= age) && self.remove(&receipt).await
                {
                    let _ = fs::remove_file(entry.path());
                }
            }
        }
    }

    /// Docker refuses while any container uses it, and keeps an image that has another name too.
    async fn remove(&self, Receipt { reference, id, brought_name, .. }: &Receipt) -> bool {
        let Ok(docker) = self.docker() else { return false };
        let delete = async |name: &str| {
            docker.find(docker.request(Method::DELETE, &format!("/images/{name}"))).await.is_ok()
        };
        // The name may have gone to another image since.
        if let Some(name) = brought_name.as_ref().filter(|name| *name != id)
            && id_of(&docker, name).await.is_ok_and(|now| now.as_ref() == Some(id))
        {
            delete(name).await;
        }
        delete(reference).await
    }
}

async fn names(docker: &Docker) -> anyhow::Result<BTreeSet<String>> {
    let images: Vec<serde_json::Value> =
        docker.send(docker.request(Method::GET, "/images/json")).await?.json().await?;
    let tags = images.iter().filter_map(|image| image["RepoTags"].as_array()).flatten();
    Ok(tags.filter_map(|tag| tag.as_str().map(String::from)).collect())
}

async fn pull(
    docker: &Docker,
    reference: &str,
    name: &ImageName,
    login: Option<&str>,
) -> anyhow::Result<()> {
    let version = reference.split_once('@').map_or(name.version(), |(_, digest)| digest);
    let query = [("fromImage", name.untagged()), ("tag", version)];
    let mut request = docker.lengthy(Method::POST, "/images/create").query(&query);
    if let Some(login) = login {
        let (user, password) = login.split_once(':').context("its login is not USER:PASSWORD")?;
        let auth =
            json!({ "username": user, "password": password, "serveraddress": name.registry() });
        request = request.header("x-registry-auth", BASE64_URL_SAFE.encode(auth.to_string()));
    }
    docker.follow(request).await.map(drop).with_context(|| format!("cannot pull {reference}"))
}

/// This blocks.
fn verified_parts(blobs: &Blobs, layers: &[Digest], archive: Digest) -> anyhow::Result<Vec<Part>> {
    let layers = layers.iter().map(|digest| Ok((*digest, blobs.verify(*digest)?)));
    Ok(archive::parts(layers.collect::<anyhow::Result<_>>()?, blobs.verify(archive)?)?)
}

/// Tags it, so that `docker image prune` leaves it. Returns the name that Docker loaded it under.
async fn load(docker: &Docker, parts: Vec<Part>, reference: &str) -> anyhow::Result<String> {
    let chunks = stream::iter(parts).then(|part| async move {
        std::io::Result::Ok(match part {
            Part::Bytes(bytes) => stream::once(ready(Ok(bytes.into()))).left_stream(),
            Part::File(file) => files::blobs::chunks(&file).await?.1.right_stream(),
        })
    });
    let body = reqwest::Body::wrap_stream(chunks.try_flatten());
    let request = docker.lengthy(Method::POST, "/images/load?quiet=1");
    let request = request.header("content-type", "application/x-tar").body(body);
    let last = docker.follow(request).await.context("cannot load the image")?;
    let name = last.strip_prefix("Loaded image ID: ").or(last.strip_prefix("Loaded image: "));
    let name = name.with_context(|| format!("Docker loaded no image: {last}"))?;
    let (repo, tag) = reference.split_once(':').context("it has no tag")?;
    let request = docker.request(Method::POST, &format!("/images/{name}/tag"));
    docker.send(request.query(&[("repo", repo), ("tag", tag)])).await?;
    Ok(name.to_owned())
}
