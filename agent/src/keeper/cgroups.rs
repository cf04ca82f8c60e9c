//! Limits, through the kernel's control groups: version 2, or version 1 where a host still has it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use shared::base::ids::ReplicaId;
use shared::base::units::Size;
use shared::spec::service::{LimitKind, Limits};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// Each limited replica gets a group of its own: under this one, or in version 1 named after it.
const PARENT: &str = "tidewall";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum CgroupVersion {
    One,
    Two,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct ControlGroup {
    version: CgroupVersion,
    path: PathBuf,
    /// The group that the agent is in, and so each keeper.
    home: PathBuf,
}

/// For each kind of limit: the parent of the replicas' groups, or why there is none.
#[derive(Clone)]
pub struct Cgroups(BTreeMap<LimitKind, Result<ControlGroup, String>>);

/// The groups of one replica.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Confinement {
    limits: Limits,
    groups: BTreeMap<LimitKind, ControlGroup>,
}

fn write(path: &Path, value: impl ToString) -> anyhow::Result<()> {
    fs::write(path, value.to_string()).with_context(|| format!("cannot write {}", path.display()))
}

fn create(path: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// The root of the hierarchy that has the controller, and this process's group in it.
fn locate(
    controller: &str,
    mounts: &str,
    own_groups: &str,
) -> Option<(CgroupVersion, PathBuf, PathBuf)> {
    let lists = |list: &str| list.split(',').any(|item| item == controller);
    let mount = |wanted: &str| {
        mounts.lines().find_map(|line| {
            let (place, kind) = line.split_once(" - ")?;
            let (place, kind): (Vec<_>, Vec<_>) =
                (place.split(' ').collect(), kind.split(' ').collect());
            let matches = *kind.first()? == wanted && (wanted == "cgroup2" || lists(kind.get(2)?));
            matches.then_some((*place.get(3)?, *place.get(4)?))
        })
    };
    let (version, (mounted, root)) = mount("cgroup")
        .map(|found| (CgroupVersion::One, found))
        .or_else(|| Some((CgroupVersion::Two, mount("cgroup2")?)))?;
    let own = own_groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        if version == CgroupVersion::One { lists(controllers) } else { controllers.is_empty() }
            .then_some(path)
    })?;
    Some((version, root.into(), Path::new(root).join(Path::new(own).strip_prefix(mounted).ok()?)))
}

impl Cgroups {
    /// `delegated` is a version 2 group, with no process in it, that the agent's user may manage.
    pub fn detect(delegated: Option<&Path>) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self::within(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"), delegated)
    }

    fn within(mounts: &str, own_groups: &str, delegated: Option<&Path>) -> Self {
        let parent = |kind: LimitKind| -> anyhow::Result<ControlGroup> {
            let controller = kind.to_string();
            let Some((version, root, home)) = locate(&controller, mounts, own_groups) else {
                bail!("the host has no cgroups mounted");
            };
            // Version 2 lets no group that holds a process hand controllers down.
            let base =
                if version == CgroupVersion::One { &home } else { delegated.unwrap_or(&root) };
            let offered = fs::read_to_string(base.join("cgroup.controllers")).unwrap_or_default();
            if version == CgroupVersion::Two
                && !offered.split_whitespace().any(|name| name == controller)
            {
                bail!("{} has no {controller} controller", base.display());
            }
            // The true root is exempt, and has no type. A container's root is not.
            let procs = fs::read_to_string(base.join("cgroup.procs")).unwrap_or_default();
            if base.join("cgroup.type").exists() && !procs.is_empty() {
                bail!("{} holds processes; set `cgroup` to a group that has none", base.display());
            }
            let may_write =
                |path: &Path| nix::unistd::access(path, nix::unistd::AccessFlags::W_OK).is_ok();
            if !may_write(base) || !may_write(&home.join("cgroup.procs")) {
                bail!(
                    "the agent may not write to {}; run it as root, or set `cgroup`",
                    base.display()
                );
            }
            Ok(ControlGroup { version, path: base.join(PARENT), home })
        };
        let kinds = [LimitKind::Cpu, LimitKind::Memory, LimitKind::Pids];
        Self(kinds.map(|kind| (kind, parent(kind).map_err(|why| format!("{why:#}")))).into())
    }

    pub fn unenforced(&self) -> BTreeMap<LimitKind, String> {
        self.0.iter().filter_map(|(kind, parent)| Some((*kind, parent.clone().err()?))).collect()
    }

    pub fn confine(&self, replica: ReplicaId, limits: Limits) -> Confinement {
        let group = |kind| {
            let parent = self.0.get(&kind)?.as_ref().ok()?;
            // Version 1 needs no parent, and one that is left would keep the agent's own group alive.
            let path = match parent.version {
                CgroupVersion::One => parent.home.join(format!("{PARENT}-{replica}")),
                CgroupVersion::Two => parent.path.join(replica.to_string()),
            };
            Some((kind, ControlGroup { path, ..parent.clone() }))
        };
        Confinement { limits, groups: limits.kinds().filter_map(group).collect() }
    }
}

impl Confinement {
    /// For a keeper in a unit of its own: puts the groups beneath the unit's, which is delegated to it.
    pub fn move_into_own_group(&mut self) -> anyhow::Result<()> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        self.move_beneath(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
    }

    fn move_beneath(&mut self, mounts: &str, own_groups: &str) -> anyhow::Result<()> {
        for (kind, group) in &mut self.groups {
            let (version, _, own) = locate(&kind.to_string(), mounts, own_groups)
                .with_context(|| format!("its unit has no group for {kind}"))?;
            if version == CgroupVersion::One {
                let name = group.path.file_name().unwrap_or_default();
                *group = ControlGroup { version, path: own.join(name), home: own };
                continue;
            }
            // The keeper steps aside, since a group that holds a process hands no controller down.
            *group = ControlGroup {
                version,
                path: own.join("limited/program"),
                home: own.join("keeper"),
            };
            create(&group.home)?;
            write(&group.home.join("cgroup.procs"), std::process::id())?;
        }
        Ok(())
    }

    /// Runs `spawn` within the groups, so that its child is never outside them, even for an instant.
    pub fn around<T>(&self, spawn: impl FnOnce() -> T) -> anyhow::Result<T> {
        self.remove();
        for (kind, group) in &self.groups {
            self.set_up(*kind, group)?;
        }
        let join = |path: &Path| write(&path.join("cgroup.procs"), std::process::id());
        for group in self.groups.values() {
            join(&group.path)?;
        }
        let spawned = spawn();
        // If it cannot leave, the keeper only counts towards the limits.
        for group in self.groups.values() {
            let _ = join(&group.home);
        }
        Ok(spawned)
    }

    fn set_up(
        &self,
        kind: LimitKind,
        ControlGroup { version, path, .. }: &ControlGroup,
    ) -> anyhow::Result<()> {
        create(path)?;
        if *version == CgroupVersion::Two {
            for ancestor in [2, 1].into_iter().filter_map(|up| path.ancestors().nth(up)) {
                write(&ancestor.join("cgroup.subtree_control"), format_args!("+{kind}"))?;
            }
        }
        let quota = self.limits.cpu.unwrap_or_default().0 * CPU_PERIOD_MICROS / 1000;
        let bytes = self.limits.memory.unwrap_or_default().0;
        let set = |file: &str, value: u64| write(&path.join(file), value);
        // Otherwise it would swap instead of meeting its limit. A kernel may have no such file.
        let set_if_present =
            |file: &str, value| if path.join(file).exists() { set(file, value) } else { Ok(()) };
        match (kind, version) {
            (LimitKind::Cpu, CgroupVersion::One) => set("cpu.cfs_period_us", CPU_PERIOD_MICROS)
                .and_then(|()| set("cpu.cfs_quota_us", quota)),
            (LimitKind::Cpu, CgroupVersion::Two) => {
                write(&path.join("cpu.max"), format_args!("{quota} {CPU_PERIOD_MICROS}"))
            }
            (LimitKind::Memory, CgroupVersion::One) => set("memory.limit_in_bytes", bytes)
                .and_then(|()| set_if_present("memory.memsw.limit_in_bytes", bytes)),
            (LimitKind::Memory, CgroupVersion::Two) => {
                set("memory.max", bytes).and_then(|()| set_if_present("memory.swap.max", 0))
            }
            (LimitKind::Pids, _) => set("pids.max", self.limits.pids.unwrap_or_default().into()),
        }
    }

    /// The memory limit, if the kernel has killed a process for it.
    pub fn exceeded_memory(&self) -> Option<Size> {
        let group = self.groups.get(&LimitKind::Memory)?;
        let file = if group.version == CgroupVersion::One {
            "memory.oom_control"
        } else {
            "memory.events"
        };
        let events = fs::read_to_string(group.path.join(file)).ok()?;
        let kills = events.lines().find_map(|line| line.strip_prefix("oom_kill "))?;
        self.limits.memory.filter(|_| kills != "0")
    }

    pub fn remove(&self) {
        for group in self.groups.values() {
            if let Err(error) = fs::remove_dir(&group.path)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot remove {}: {error}", group.path.display());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shared::base::units::Cpu;

    use super::*;

    /// A folder stands in for a version 2 hierarchy, which a host with version 1 cannot have.
    #[test]
    fn version_two_gets_its_own_files_and_names_a_missing_controller() {
        let root = tempfile::tempdir().unwrap();
        let home = root.path().join("system.slice/agent.service");
        create(&home).unwrap();
        write(&home.join("cgroup.procs"), "").unwrap();
        write(&root.path().join("cgroup.controllers"), "cpuset cpu memory\n").unwrap();
        let mounts = format!(
            "35 24 0:30 / {} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n",
            root.path().display()
        );
        let cgroups = Cgroups::within(&mounts, "0::/system.slice/agent.service\n", None);
        let unenforced = cgroups.unenforced();
        assert!(
            unenforced.len() == 1
                && unenforced[&LimitKind::Pids].ends_with("has no pids controller")
        );

        let limits = Limits { cpu: Some(Cpu(250)), memory: Some(Size(64 << 20)), pids: Some(9) };
        let confinement = cgroups.confine(ReplicaId::from_bits(1), limits);
        let read = |file| {
            fs::read_to_string(root.path().join("tidewall/000000000001").join(file)).unwrap()
        };
        let seen =
            confinement.around(|| ["cpu.max", "memory.max", "cgroup.procs"].map(read)).unwrap();
        assert_eq!(seen, ["25000 100000", "67108864", &std::process::id().to_string()]);
        assert_eq!(fs::read_to_string(home.join("cgroup.procs")).unwrap(), seen[2]);

        let (mut in_unit, unit) = (confinement.clone(), root.path().join("replica.service"));
        in_unit.move_beneath(&mounts, "0::/replica.service\n").unwrap();
        let read = |file| fs::read_to_string(unit.join(file)).unwrap();
        assert_eq!(read("keeper/cgroup.procs"), seen[2]);
        assert_eq!(in_unit.around(|| read("limited/program/memory.max")).unwrap(), seen[1]);

        write(&root.path().join("cgroup.procs"), 1).unwrap();
        let unenforced = || Cgroups::within(&mounts, "0::/\n", None).unenforced();
        assert_eq!(unenforced().len(), 1);
        write(&root.path().join("cgroup.type"), "domain").unwrap();
        assert!(unenforced()[&LimitKind::Memory].contains("holds processes"));
    }
}
