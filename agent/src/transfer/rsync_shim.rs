//! The rsync shim: what rsync runs in place of ssh. It joins its input and output to the source's agent.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use futures_util::TryStreamExt;
use shared::wire::copy::{Peer, ReadQuery};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::process::Command;
use tokio_util::io::{ReaderStream, StreamReader};
use transport::client::UNTIMED;
use transport::routes::agent::ReadVolume;

use super::client_of;

/// The hidden command of the `tidewall` binary that runs one.
pub const COMMAND: &str = "rsync-shim";
const DIR_VARIABLE: &str = "TIDEWALL_RSYNC_SHIM_DIR";
const SOURCE_VARIABLE: &str = "TIDEWALL_RSYNC_SHIM_SOURCE";

/// Gives rsync its source.
pub(super) fn set_source<'a>(
    rsync: &'a mut Command,
    state_dir: &Path,
    source: (Peer, &ReadQuery),
) -> &'a mut Command {
    rsync.env(DIR_VARIABLE, state_dir).env(SOURCE_VARIABLE, serde_json::json!(source).to_string());
    rsync.arg(format!("--rsh=/proc/{}/exe {COMMAND}", std::process::id())).arg("source:./")
}

/// `arguments` end with the command that rsync would have ssh run.
pub fn main(arguments: &[OsString]) -> anyhow::Result<()> {
    let dir = PathBuf::from(std::env::var_os(DIR_VARIABLE).context("only an agent runs this")?);
    let (owner, query): (Peer, ReadQuery) = serde_json::from_str(&std::env::var(SOURCE_VARIABLE)?)?;
    // Such as `-logDtprce.iLsfxC`: options, and after `e` what this rsync can do.
    let mut words =
        arguments.iter().filter_map(|word| word.to_str()).filter(|word| !word.starts_with("--"));
    let (_, abilities) = words
        .find_map(|word| word.strip_prefix('-')?.split_once('e'))
        .context("rsync gave no options")?;
    let query = ReadQuery { abilities: Some(abilities.into()), ..query };

    let client = client_of(&dir, owner)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // They are sockets, which are read and written as pipes are.
        let [input, output] = [
            std::io::stdin().as_fd().try_clone_to_owned()?,
            std::io::stdout().as_fd().try_clone_to_owned()?,
        ];
        for fd in [&input, &output] {
            rustix::io::ioctl_fionbio(fd, true)?;
        }
        let input = ReaderStream::new(Receiver::from_owned_fd_unchecked(input)?);
        let request = ReadVolume::request(&query, reqwest::Body::wrap_stream(input));
        let answer = client.execute(request.timeout(UNTIMED)).await?;
        let mut answer = StreamReader::new(answer.bytes_stream().map_err(std::io::Error::other));
        tokio::io::copy_buf(&mut answer, &mut Sender::from_owned_fd_unchecked(output)?).await?;
        Ok(())
    })
}
