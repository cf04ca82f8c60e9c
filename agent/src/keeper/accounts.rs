//! On an installed host each service has a user of its own, made when it first runs there.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Uid, User, setfsgid, setfsuid};
use serde::{Deserialize, Serialize};
use shared::base::digest::Digest;
use shared::base::ids::ServiceName;
use shared::wire::replica::{RunAs, WantedReplica};

use super::{Keepers, inherited_env};

const DESCRIPTION: &str = "Tidewall service";
const LONGEST_NAME: usize = 31;
/// Above people's ids and systemd's, and below those that `useradd` sets aside for containers.
const ID_RANGE: &str = "r - 70000-99999";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnixUser {
    name: String,
    uid: u32,
    gid: u32,
}

/// No service's name has a capital, so a name that is changed here is never another service's.
/// systemd takes no dot.
fn user_name(service: &ServiceName) -> String {
    let name = format!("tw-{service}").replace('.', "P");
    if name.len() <= LONGEST_NAME {
        return name;
    }
    format!("{}X{}", &name[..14], &Digest::of(&name).hex()[..16])
}

impl UnixUser {
    /// `None` if the replica runs as the agent's own user. This may block.
    pub fn of(replica: &WantedReplica, keepers: Keepers) -> anyhow::Result<Option<Self>> {
        if keepers == Keepers::Children || replica.run_as == RunAs::Agent {
            return Ok(None);
        }
        // What shares files shares their owner.
        let name = user_name(replica.lenders.values().next().unwrap_or(&replica.service));
        let find = || User::from_name(&name).with_context(|| format!("cannot look up {name}"));
        let user = match find()? {
            Some(user) => user,
            None => {
                create(&name).with_context(|| format!("cannot add the user {name}"))?;
                find()?.with_context(|| format!("systemd-sysusers did not add the user {name}"))?
            }
        };
        let (uid, gid) = (user.uid.as_raw(), user.gid.as_raw());
        ensure!(uid != 0 && gid != 0, "the user {name} has root's id or group");
        Ok(Some(Self { name, uid, gid }))
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Call it before the replica's own variables are set, which may replace these.
    pub fn assume(&self, command: &mut Command, home: &Path) {
        command.uid(self.uid).gid(self.gid).env("HOME", home);
        command.env("USER", &self.name).env("LOGNAME", &self.name);
    }

    pub fn give(&self, path: &Path) -> anyhow::Result<()> {
        chown(path, Some(self.uid), Some(self.gid))
            .with_context(|| format!("cannot give {} to {}", path.display(), self.name))
    }

    /// For a volume that is not in use. One that came from another host has that host's ids.
    pub fn take_over(&self, path: &Path) -> anyhow::Result<()> {
        let facts = fs::symlink_metadata(path)?;
        if std::os::unix::fs::MetadataExt::uid(&facts) == self.uid {
            return Ok(());
        }
        // The folder itself comes last, so that an interrupted pass is made again.
        if facts.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| self.take_over(&entry?.path()))?;
        }
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
            .with_context(|| format!("cannot give {} to {}", path.display(), self.name))
    }

    /// Lets this user, and no other, reach what is its own within one of the agent's folders.
    pub fn let_through(&self, dir: &Path) -> anyhow::Result<()> {
        open_to_group(dir, self.gid)
    }
}

/// The ids of the users that have been made for services, which are never deleted.
pub fn service_users() -> BTreeSet<u32> {
    let uid = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, uid, _, DESCRIPTION, ..] => uid.parse().ok().filter(|it| *it != 0),
        _ => None,
    };
    let users = fs::read("/etc/passwd").unwrap_or_default();
    String::from_utf8_lossy(&users).lines().filter_map(uid).collect()
}

/// Lets a group, and no other, pass through one of the agent's folders.
pub fn open_to_group(dir: &Path, gid: u32) -> anyhow::Result<()> {
    chown(dir, None, Some(gid))
        .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(0o710)))
        .with_context(|| format!("cannot open {} to group {gid}", dir.display()))
}

/// Does `work` with only that user's rights to files. A service can swap anything in its folders for
/// a link at any moment, and root would follow it.
pub fn with_rights_of<T>(account: Option<&UnixUser>, work: impl FnOnce() -> T) -> T {
    struct Own(Uid, Gid);
    impl Drop for Own {
        fn drop(&mut self) {
            setfsuid(self.0);
            setfsgid(self.1);
        }
    }
    // These two concern the calling thread alone.
    let _own = account.map(|it| Own(setfsuid(it.uid.into()), setfsgid(it.gid.into())));
    work()
}

/// Lets every user pass through one of the agent's folders, but not list it.
pub fn make_passable(dir: &Path) -> anyhow::Result<()> {
    fs::set_permissions(dir, Permissions::from_mode(0o711))
        .with_context(|| format!("cannot set the mode of {}", dir.display()))
}

fn create(name: &str) -> anyhow::Result<()> {
    // A container may have only 65,536 ids, and then the few for system users must do.
    let has_all_ids =
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let output = Command::new("systemd-sysusers")
        .arg("--inline")
        .args(has_all_ids.then_some(ID_RANGE))
        .arg(format!("u {name} - \"{DESCRIPTION}\""))
        .env_clear()
        .envs(inherited_env())
        .stdin(Stdio::null())
        .output()
        .context("cannot run systemd-sysusers")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_shortened_and_stay_apart() {
        let user = |service: &str| user_name(&service.parse().unwrap());
        assert_eq!(user("web"), "tw-web");
        let (first, second) = (user(&"a".repeat(62)), user(&"a".repeat(63)));
        assert_ne!(first, second);
        assert_eq!(first.len(), LONGEST_NAME);
        assert!(first["tw-".len()..].parse::<ServiceName>().is_err());
    }
}
