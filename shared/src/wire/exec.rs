//! A command within a replica. Its output is the answer to one request, and its input comes in others.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{RequestId, Slot};
use crate::base::text::Invalid;
use crate::base::units::Size;
use crate::invalid;
use crate::spec::service::MAX_LAUNCH_BYTES;

/// Of one frame's content, and of one request with input.
pub const MAX_FRAME_SIZE: Size = Size(1 << 20);
const HEAD_BYTES: usize = 5;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ExecRequest {
    /// The caller chooses it, and sends the input under it.
    pub id: RequestId,
    /// By default the first that is running.
    #[serde(default)]
    pub slot: Option<Slot>,
    pub command: Vec<String>,
    /// Without it, the command gets pipes.
    #[serde(default)]
    pub terminal: Option<Terminal>,
}

impl ExecRequest {
    pub fn check(&self) -> Result<(), Invalid> {
        let texts = || self.command.iter().chain(self.terminal.iter().map(|it| &it.kind));
        if self.command.first().is_none_or(String::is_empty) {
            Err(invalid!("the command must name a program"))
        } else if texts().any(|text| text.contains('\0')) {
            Err(invalid!("the command holds a NUL character"))
        } else if texts().map(|text| text.len() + 1).sum::<usize>() > MAX_LAUNCH_BYTES {
            Err(invalid!("the command is over the limit of 128KiB"))
        } else {
            Ok(())
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Terminal {
    /// For `TERM`.
    pub kind: String,
    pub window: Window,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// A byte for its kind, four for the length of its content in network order, and that content.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// Says nothing. Writing it is how a server learns that its client has gone.
    Beat,
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// As a shell would give it.
    Exited(u8),
    /// Why there is no exit status.
    Failed(String),
    Input(Vec<u8>),
    EndOfInput,
    Resize(Window),
    /// Only from an agent to the process that runs the command for it.
    Begin(ExecRequest),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let frame = |kind: u8, content: &[u8]| {
            [&[kind][..], &(content.len() as u32).to_be_bytes(), content].concat()
        };
        match self {
            Self::Beat => frame(0, &[]),
            Self::Stdout(bytes) => frame(1, bytes),
            Self::Stderr(bytes) => frame(2, bytes),
            Self::Exited(status) => frame(3, &[*status]),
            Self::Failed(why) => frame(4, why.as_bytes()),
            Self::Input(bytes) => frame(5, bytes),
            Self::EndOfInput => frame(6, &[]),
            Self::Resize(Window { rows, columns }) => {
                frame(7, [rows.to_be_bytes(), columns.to_be_bytes()].as_flattened())
            }
            Self::Begin(request) => frame(8, &serde_json::to_vec(request).unwrap_or_default()),
        }
    }

    /// Takes the first frame out of `pending`, if all of it is there.
    pub fn take(pending: &mut Vec<u8>) -> Result<Option<Self>, Invalid> {
        let Some((&[kind, length @ ..], rest)) = pending.split_first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if length as u64 > MAX_FRAME_SIZE.0 {
            return Err(invalid!("a frame is over the limit of {MAX_FRAME_SIZE}"));
        }
        let Some(content) = rest.get(..length) else { return Ok(None) };
        let malformed = || invalid!("a frame of kind {kind} is malformed");
        let frame = match (kind, content) {
            (1, _) => Self::Stdout(content.into()),
            (2, _) => Self::Stderr(content.into()),
            (3, [status]) => Self::Exited(*status),
            (4, _) => Self::Failed(String::from_utf8_lossy(content).into()),
            (5, _) => Self::Input(content.into()),
            (6, _) => Self::EndOfInput,
            (7, &[a, b, c, d]) => Self::Resize(Window {
                rows: u16::from_be_bytes([a, b]),
                columns: u16::from_be_bytes([c, d]),
            }),
            (8, _) => Self::Begin(serde_json::from_slice(content).map_err(|_| malformed())?),
            (3 | 7, _) => return Err(malformed()),
            // Also the kinds of later versions.
            _ => Self::Beat,
        };
        pending.drain(..HEAD_BYTES + length);
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_whole_however_they_are_cut_and_bad_ones_are_refused() {
        let frames = [
            Frame::Stdout(vec![0, 255, 10]),
            Frame::Beat,
            Frame::Resize(Window { rows: 300, columns: 2 }),
            Frame::EndOfInput,
            Frame::Exited(130),
        ];
        let (mut pending, mut taken) = (Vec::new(), Vec::new());
        for byte in frames.iter().flat_map(Frame::encode) {
            pending.push(byte);
            taken.extend(Frame::take(&mut pending).unwrap());
        }
        assert_eq!(taken, frames);
        assert_eq!(Frame::take(&mut vec![99, 0, 0, 0, 1, 7]), Ok(Some(Frame::Beat)));
        assert!(Frame::take(&mut vec![1, 255, 255, 255, 255]).is_err());
        assert!(Frame::take(&mut vec![3, 0, 0, 0, 0]).is_err());
    }
}
