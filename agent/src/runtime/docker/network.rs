//! A container that has host names or is isolated gets a second one, the *holder*, and joins its network
//! name space. So the firewall knows it before the program starts, and the rules for the names are in place,
//! touch nothing of the host, and go with the replica. The holder runs the host's own `sleep` and `nft` in an empty image.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Context;
use reqwest::Method;
use serde_json::{Value, json};
use shared::base::digest::Digest;
use shared::base::ids::ReplicaId;

use super::container::{Handle, RunningContainer};
use super::{Docker, bridge_address, exec};
use crate::layout::replica_dir;
use crate::reports::Reporter;
use crate::wanted::WantedReceiver;
use crate::{names, nft};

const EMPTY_IMAGE: &str = "tidewall-network";
/// Two blocks of zeros are a tar file with nothing in it.
const EMPTY_TAR: &[u8] = &[0; 1024];
const PROGRAM_FOLDERS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
/// Says whose it is, by the replica's folder.
const FOLDER_LABEL: &str = "tidewall.network-of";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Whether it has no file and no setting. A shipped archive can claim any tag, so the name proves nothing.
fn is_empty(image: &Value) -> bool {
    let is_unset =
        |it: &Value| [Value::Null, json!(""), json!(false), json!([]), json!({})].contains(it);
    let layer = format!("sha256:{}", Digest::of(EMPTY_TAR).hex());
    image["RootFS"]["Layers"] == json!([layer])
        && image["Config"].as_object().is_none_or(|settings| settings.values().all(is_unset))
}

/// Its id. It is made if Docker lacks it.
async fn empty_image(docker: &Docker) -> anyhow::Result<Value> {
    let find = async || {
        let image = docker.inspect("images", EMPTY_IMAGE).await?;
        anyhow::Ok(image.filter(is_empty).map(|it| it["Id"].clone()))
    };
    if let Some(id) = find().await? {
        return Ok(id);
    }
    let import = docker.request(Method::POST, "/images/create");
    docker.follow(import.query(&[("fromSrc", "-"), ("repo", EMPTY_IMAGE)]).body(EMPTY_TAR)).await?;
    find().await?.with_context(|| format!("the image {EMPTY_IMAGE} is not empty"))
}

/// The holder's own part of the request to create it.
pub(super) async fn holder_request(docker: &Docker, replica_dir: &Path) -> anyhow::Result<Value> {
    let folders = PROGRAM_FOLDERS.into_iter().filter(|it| Path::new(it).exists());
    let mount = |it| json!({ "Type": "bind", "Source": it, "Target": it, "ReadOnly": true });
    Ok(json!({
        "Image": empty_image(docker).await?,
        "Cmd": ["/bin/sleep", "infinity"],
        "Labels": { FOLDER_LABEL: replica_dir },
        "HostConfig": {
            "Mounts": folders.map(mount).collect::<Vec<_>>(),
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
            "LogConfig": { "Type": "none" },
        },
    }))
}

/// The rules that a holder was last given. The lock keeps an older set from overtaking a newer one.
type Loaded = Arc<tokio::sync::Mutex<Option<String>>>;

#[derive(Clone)]
pub struct Holders {
    state_dir: PathBuf,
    wanted: WantedReceiver,
    reporter: Reporter,
    loaded: Arc<Mutex<BTreeMap<ReplicaId, Loaded>>>,
}

impl Holders {
    pub fn new(state_dir: &Path, wanted: WantedReceiver, reporter: Reporter) -> Self {
        Self { state_dir: state_dir.to_owned(), wanted, reporter, loaded: Arc::default() }
    }

    fn loaded(&self, id: ReplicaId) -> Loaded {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner).entry(id).or_default().clone()
    }

    fn holder_of(&self, id: ReplicaId) -> Option<Handle> {
        Handle::in_folder(&replica_dir(&self.state_dir, id))?.holder()
    }

    /// Starts the replica's, if it has one, with its rules.
    pub async fn start(&self, id: ReplicaId) -> anyhow::Result<()> {
        let Some(holder) = self.holder_of(id) else { return Ok(()) };
        let docker = Docker::new(&holder.socket)?;
        docker
            .send(docker.request(Method::POST, &format!("/containers/{}/start", holder.name)))
            .await?;
        *self.loaded(id).lock().await = None;
        let loaded = self.load(id, &holder).await;
        if let Err(error) = &loaded {
            // Until the host is next looked at, containers start without. Many need only NAME_HOST.
            self.reporter
                .edit_host(|host| host.container_names_problem = Some(format!("{error:#}")));
        }
        loaded.context("cannot give it its host names")
    }

    async fn load(&self, id: ReplicaId, holder: &Handle) -> anyhow::Result<()> {
        if holder.lacks_names {
            return Ok(());
        }
        let loaded = self.loaded(id);
        let mut loaded = loaded.lock().await;
        let set = self.wanted.borrow().clone();
        let Some(replica) = set.iter().flat_map(|it| &it.replicas).find(|it| it.id == id) else {
            return Ok(());
        };
        let gateway =
            bridge_address().and_then(|it| if let IpAddr::V4(it) = it { Some(it) } else { None });
        let rules = names::rules(replica.names.iter(), gateway);
        if loaded.as_ref() != Some(&rules) {
            let nft = nft::path().context("nftables is not installed")?;
            // One argument has a limit of its own, so each line is one.
            let command =
                [nft.to_owned()].into_iter().chain(rules.lines().map(|it| format!("{it};")));
            exec::run_check(holder, &command.collect::<Vec<_>>())
                .await
                .ok()
                .context("nft refuses its rules; the kernel may lack NAT for nftables")?;
            *loaded = Some(rules);
        }
        Ok(())
    }

    /// Removes those whose replica has gone while Docker did not answer.
    pub async fn sweep(&self, docker: &Docker) -> anyhow::Result<()> {
        let filters = json!({ "label": [FOLDER_LABEL] }).to_string();
        let list = docker
            .request(Method::GET, "/containers/json")
            .query(&[("all", "1"), ("filters", &filters)]);
        for holder in docker.send(list).await?.json::<Vec<Value>>().await? {
            let dir = Path::new(holder["Labels"][FOLDER_LABEL].as_str().unwrap_or_default());
            if let Some(id) =
                holder["Id"].as_str().filter(|_| dir.starts_with(&self.state_dir) && !dir.exists())
            {
                docker
                    .find(docker.request(Method::DELETE, &format!("/containers/{id}?force=1")))
                    .await?;
            }
        }
        Ok(())
    }

    /// Keeps the rules of those that run up to date, as peers move and services gain ports.
    pub async fn follow(mut self) {
        loop {
            let set = self.wanted.borrow_and_update().clone();
            let named = set.iter().flat_map(|it| &it.replicas).filter(|it| !it.names.is_empty());
            let ids: Vec<_> = named.map(|it| it.id).collect();
            self.loaded
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .retain(|id, _| ids.contains(id));
            let mut has_failed = false;
            for id in ids {
                let was_loaded = self.loaded(id).lock().await.is_some();
                let runs =
                    || RunningContainer::in_folder(&replica_dir(&self.state_dir, id)).is_some();
                let Some(holder) = self.holder_of(id).filter(|_| was_loaded || runs()) else {
                    continue;
                };
                if let Err(error) = self.load(id, &holder).await {
                    tracing::warn!("the host names of replica {id} are out of date: {error:#}");
                    has_failed = true;
                }
            }
            tokio::select! {
                changed = self.wanted.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(RETRY_PAUSE), if has_failed => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_with_a_file_or_a_setting_is_not_taken_for_the_empty_one() {
        let empty = "sha256:5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef";
        let image = |layers, config| json!({ "RootFS": { "Layers": layers }, "Config": config });
        assert!(is_empty(&image(json!([empty]), json!({ "Env": null, "User": "", "Tty": false }))));
        assert!(!is_empty(&image(json!([empty]), json!({ "Entrypoint": ["/bin/sh"] }))));
        assert!(!is_empty(&image(json!([empty, "sha256:0"]), json!({}))));
    }
}
