//! What a render says about queues. It is one map, which HAProxy's script and the agent both read.
//!
//! | Key | Value | Says |
//! |---|---|---|
//! | `any` | `yes` | That there are other entries. It is all that an ordinary request looks up |
//! | `edge:BACKEND`, `call:BACKEND` | `ID:MILLISECONDS:UNTIL` | That what comes that way waits |
//! | `watch:BACKEND` | `ID:KIND` | What the agent is to count or close |

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::render::{File, Render};
use crate::base::ids::QueueId;
use crate::base::proxy_text::{QUEUE_MAP, Token, map_entries};
use crate::base::units::Period;

pub const ANY_QUEUE: &str = "any";

/// For one backend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QueueOrder {
    pub shut: Option<Shut>,
    pub watch: Option<Watch>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shut {
    pub id: QueueId,
    /// It opens by itself this long after the first request has come.
    pub limit: Period,
    pub scope: Scope,
    pub until: Until,
}

/// Which requests wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Calls go through, since a request in flight may depend on them.
    Public,
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Until the entry goes.
    Told,
    /// Only while the backend has no server that is up.
    Server,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Watch {
    pub id: QueueId,
    pub kind: WatchKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WatchKind {
    /// Count the requests that were in flight when the watch with this id began.
    Earlier,
    /// Count all the others.
    Later,
    /// Close the connections that would never end, to servers that have left the render.
    Close,
}

impl WatchKind {
    const ALL: [Self; 3] = [Self::Earlier, Self::Later, Self::Close];

    fn as_str(self) -> &'static str {
        match self {
            Self::Earlier => "earlier",
            Self::Later => "later",
            Self::Close => "close",
        }
    }
}

/// The content of [`QUEUE_MAP`].
pub fn queue_map(orders: impl Iterator<Item = (Token, QueueOrder)>) -> File {
    let mut lines = Vec::new();
    for (backend, QueueOrder { shut, watch }) in orders {
        if let Some(Shut { id, limit, scope, until }) = shut {
            let until = if until == Until::Told { "told" } else { "server" };
            let value = format!("{id}:{}:{until}", limit.as_millis());
            lines.push(format!("edge:{backend} {value}\n"));
            lines.extend((scope == Scope::All).then(|| format!("call:{backend} {value}\n")));
        }
        if let Some(Watch { id, kind }) = watch {
            lines.push(format!("watch:{backend} {id}:{}\n", kind.as_str()));
        }
    }
    lines.extend((!lines.is_empty()).then(|| format!("{ANY_QUEUE} yes\n")));
    lines.sort();
    File::new(lines.concat())
}

/// The backend in a key under which requests wait.
pub fn backend_of_key(key: &str) -> Option<&str> {
    key.strip_prefix("edge:").or(key.strip_prefix("call:"))
}

impl Render {
    /// Empty while no queue is shut or about to be.
    pub fn queue_map(&self) -> &str {
        self.files().get(QUEUE_MAP).map_or("", |file| file.text())
    }

    pub fn queues_calls_to(&self, backend: &Token) -> bool {
        map_entries(self.queue_map())
            .any(|(key, _)| key.strip_prefix("call:") == Some(backend.as_str()))
    }

    pub fn watches(&self) -> impl Iterator<Item = (Token, Watch)> {
        map_entries(self.queue_map()).filter_map(|(key, value)| {
            let (id, kind) = value.split_once(':')?;
            let kind = WatchKind::ALL.into_iter().find(|it| it.as_str() == kind)?;
            Some((key.strip_prefix("watch:")?.parse().ok()?, Watch { id: id.parse().ok()?, kind }))
        })
    }
}
