//! What the kernel lets a container do: capabilities, groups, limits, tunables and security modules.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::text::{Invalid, checked_text, is_made_of, joined, nearest, quoted};
use crate::spec::rule::{BrokenRule, require};
use crate::{invalid, serde_as_text};

/// Every container has these, unless it drops them.
const DEFAULT_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD \
    NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
const OTHER_CAPABILITIES: &str = "ALL AUDIT_CONTROL AUDIT_READ BLOCK_SUSPEND BPF CHECKPOINT_RESTORE \
    DAC_READ_SEARCH IPC_LOCK IPC_OWNER LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE NET_ADMIN \
    NET_BROADCAST PERFMON SYSLOG SYS_ADMIN SYS_BOOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE \
    SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

checked_text!(
    /// A capability of Linux without its `CAP_`, such as `NET_ADMIN`, or `ALL`.
    Capability,
    |text| {
        let upper = text.trim().to_uppercase();
        let name = upper.strip_prefix("CAP_").unwrap_or(&upper);
        let known = || DEFAULT_CAPABILITIES.split(' ').chain(OTHER_CAPABILITIES.split(' '));
        match nearest(name, known()) {
            Some(near) if near == name => Ok(name.to_owned()),
            Some(near) => Err(invalid!("{} is not a capability; did you mean {near}?", quoted(text))),
            None => Err(invalid!("{} is not a capability such as \"NET_ADMIN\"", quoted(text))),
        }
    }
);

impl Capability {
    pub(super) fn is_dockers_default(&self) -> bool {
        DEFAULT_CAPABILITIES.split(' ').any(|name| name == self.as_str())
    }
}

checked_text!(
    /// A group's number, or its name in the image.
    Group,
    |text| {
        if is_made_of(text, "_-.", 64) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not a group such as \"video\" or 999", quoted(text)))
        }
    }
);

const NO_NEW_PRIVILEGES: &str = "no-new-privileges";

checked_text!(
    /// Such as `no-new-privileges=true` or `apparmor=unconfined`.
    SecurityOption,
    |text| match text.split_once(['=', ':']).unwrap_or((text, "")) {
        (NO_NEW_PRIVILEGES, "") => Ok(format!("{NO_NEW_PRIVILEGES}=true")),
        (name @ NO_NEW_PRIVILEGES, value @ ("true" | "false"))
        | (name @ ("seccomp" | "systempaths"), value @ "unconfined") => Ok(format!("{name}={value}")),
        (name @ ("apparmor" | "label"), value) if is_made_of(value, "_-.:,/", 256) => {
            Ok(format!("{name}={value}"))
        }
        ("seccomp", _) => Err(invalid!("a profile is not shipped; `seccomp` takes only \"unconfined\"")),
        _ => Err(invalid!(
            "{} is not one of {NO_NEW_PRIVILEGES}, apparmor=PROFILE, label=LABEL, \
             seccomp=unconfined and systempaths=unconfined",
            quoted(text)
        )),
    }
);

impl SecurityOption {
    pub(super) fn may_unconfine(&self) -> bool {
        !self.as_str().starts_with(NO_NEW_PRIVILEGES)
    }

    /// Docker's API has fields for this one, and refuses it as an option.
    pub fn unmasks_system_paths(&self) -> bool {
        self.as_str().starts_with("systempaths=")
    }
}

/// Beside those of the network and of message queues, a container has its own of only these.
const OWN_KERNEL_SYSCTLS: [&str; 9] = [
    "domainname",
    "msgmax",
    "msgmnb",
    "msgmni",
    "sem",
    "shm_rmid_forced",
    "shmall",
    "shmmax",
    "shmmni",
];

checked_text!(
    /// A tunable of which a container has its own, such as `net.core.somaxconn`.
    Sysctl,
    |text| {
        let is_own = text.starts_with("net.")
            || text.starts_with("fs.mqueue.")
            || text.strip_prefix("kernel.").is_some_and(|it| OWN_KERNEL_SYSCTLS.contains(&it));
        if text.len() > 128 || !text.split('.').all(|part| is_made_of(part, "_-", 128)) {
            Err(invalid!("{} is not a name such as \"net.core.somaxconn\"", quoted(text)))
        } else if !is_own {
            Err(invalid!("a container has no {text} of its own; set it on the host"))
        } else {
            Ok(text.to_owned())
        }
    }
);

impl Sysctl {
    pub fn is_of_network(&self) -> bool {
        self.as_str().starts_with("net.")
    }

    /// Some kernels let any name space write those of the host's one table of connections.
    pub(super) fn may_reach_host(&self) -> bool {
        ["net.netfilter.", "net.nf_"].iter().any(|prefix| self.as_str().starts_with(prefix))
    }
}

checked_text!(SysctlValue, |text| {
    if (1..=256).contains(&text.len()) && !text.contains(char::is_control) {
        Ok(text.to_owned())
    } else {
        Err(invalid!("{} is not one line of 1 to 256 bytes", quoted(text)))
    }
});

/// Each with the most that a container commonly has without asking. More takes from the host what
/// `limits` does not bound, such as its scheduler or memory that cannot be reclaimed.
const ULIMITS: [(&str, Bound); 15] = [
    ("core", Bound::Unlimited),
    ("cpu", Bound::Unlimited),
    ("data", Bound::Unlimited),
    ("fsize", Bound::Unlimited),
    ("locks", Bound::Unlimited),
    ("memlock", Bound::At(8 << 20)),
    ("msgqueue", Bound::At(819_200)),
    ("nice", Bound::At(0)),
    ("nofile", Bound::At(1 << 20)),
    ("nproc", Bound::Unlimited),
    ("rss", Bound::Unlimited),
    ("rtprio", Bound::At(0)),
    ("rttime", Bound::Unlimited),
    // Its default follows the host's memory, so any number may be more.
    ("sigpending", Bound::At(0)),
    ("stack", Bound::Unlimited),
];

checked_text!(
    /// Such as `nofile`.
    UlimitName,
    |text| {
        let names = ULIMITS.map(|(name, _)| name);
        if names.contains(&text) {
            Ok(text.to_owned())
        } else {
            Err(invalid!("{} is not one of {}", quoted(text), joined(names, ", ")))
        }
    }
);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    At(i64),
    Unlimited,
}

impl Bound {
    /// As Docker and Compose write it.
    pub fn number(self) -> i64 {
        match self {
            Self::At(number) => number,
            Self::Unlimited => -1,
        }
    }
}

impl FromStr for Bound {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse() {
            Ok(-1) => Ok(Self::Unlimited),
            Ok(number @ 0..) => Ok(Self::At(number)),
            _ => Err(invalid!("{} is not a whole number, or -1 for no limit", quoted(text))),
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

serde_as_text!(Bound, "A whole number, or -1 for no limit.");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ulimit {
    pub soft: Bound,
    pub hard: Bound,
}

impl Ulimit {
    pub(super) fn is_raised(self, name: &UlimitName) -> bool {
        ULIMITS.iter().any(|(known, usual)| *known == name.as_str() && self.hard > *usual)
    }

    pub(super) fn check(self, name: &UlimitName) -> Result<(), BrokenRule> {
        require(self.soft <= self.hard, "ulimits", format_args!("{name} has `soft` above `hard`"))
    }
}

impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.soft, self.hard)
    }
}
