//! A container's folders in memory.

use crate::base::text::{checked_text, quoted};
use crate::invalid;
use crate::spec::volume::MountPath;

/// Docker also passes on such flags as `bind`, which would make it another kind of mount.
const FLAGS: &str = "defaults rw ro exec noexec suid nosuid dev nodev sync async atime noatime nodiratime relatime strictatime";

fn is_option(option: &str) -> bool {
    let is_number =
        |text: &str, radix| u64::from_str_radix(text, radix).is_ok() && !text.starts_with('+');
    match option.split_once('=') {
        None => FLAGS.split(' ').any(|flag| flag == option),
        Some(("mode", mode)) => is_number(mode, 8),
        Some(("uid" | "gid", id)) => is_number(id, 10),
        Some(("size" | "nr_inodes" | "nr_blocks", amount)) => {
            is_number(amount.strip_suffix(|unit| "kKmMgG%".contains(unit)).unwrap_or(amount), 10)
        }
        Some(_) => false,
    }
}

checked_text!(
    /// As `mount` takes them, such as `size=64m,mode=1777`. It may be empty.
    TmpfsOptions,
    |text| match text.split_terminator(',').find(|option| !is_option(option)) {
        _ if text.len() > 256 => Err(invalid!("its options are over the limit of 256 bytes")),
        Some(option) => Err(invalid!(
            "{} is not an option such as size=64m, mode=1777, uid=1000 or noexec",
            quoted(option)
        )),
        None => Ok(text.to_owned()),
    }
);

impl TmpfsOptions {
    /// As a fleet file has them.
    pub(super) fn after(&self, at: &MountPath) -> String {
        if self.as_str().is_empty() { at.to_string() } else { format!("{at}:{self}") }
    }
}
