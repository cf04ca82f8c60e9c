//! Loopback ports that no other test, in any process, is using.

use std::net::TcpListener;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

const COUNT: u16 = 20;

/// Twenty in a row.
pub struct Ports {
    pub first: u16,
    _claim: UnixListener,
}

impl Ports {
    /// Above 10080, the highest that browsers refuse, and below those that `tidewall dev` takes.
    pub const ALL: Range<u16> = 10_100..12_000;

    pub fn claim() -> Self {
        let claim = |first: u16| {
            let name =
                SocketAddr::from_abstract_name(format!("tidewall-test-ports-{first}")).ok()?;
            let claim = UnixListener::bind_addr(&name).ok()?;
            let free =
                (first..first + COUNT).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
            free.then_some(Self { first, _claim: claim })
        };
        Self::ALL.step_by(COUNT.into()).find_map(claim).expect("a block of ports is free")
    }
}
