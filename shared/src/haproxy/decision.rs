//! How a proxy makes a change, and why.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MAX_REASONS: usize = 32;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The worker needs no change; the files may.
    FileOnly,
    Runtime,
    Reload,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::FileOnly => "file_only",
            Self::Runtime => "runtime",
            Self::Reload => "reload",
        })
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ReasonCode {
    UnknownBaseline,
    FormatChanged,
    ReloadPending,
    SectionChanged,
    ProfileAdded,
    ProfileChanged,
    ProfileRemoved,
    UndescribedChange,
    BackendAdded,
    BackendRemoved,
    BackendChanged,
    BackendHasSnippet,
    NamedBySnippet,
    BackendNameInUse,
    ServersFixed,
    ServerOptionsChanged,
    ServerOptionNotDynamic,
    FileNotLoaded,
    FileRemoved,
    FileTooLarge,
    CrtListEntryChanged,
    OpKindMissing,
    TooManyOps,
    TooManyPendingDeletes,
    OpRefused,
    ByHand,
    /// From a newer version.
    #[serde(other)]
    Other,
}

impl ReasonCode {
    pub fn needs_reload(self) -> bool {
        !matches!(self, Self::FileNotLoaded | Self::FileRemoved | Self::ProfileRemoved)
    }

    fn explanation(self) -> &'static str {
        match self {
            Self::UnknownBaseline => "what the proxy runs is not known",
            Self::FormatChanged => "its configuration gets another format",
            Self::ReloadPending => "a reload is already due",
            Self::SectionChanged => "the section changes, which no runtime op can do",
            Self::ProfileAdded => "a new mix of timeouts, balancing and check has to be loaded",
            Self::ProfileChanged => "settings that backends share change",
            Self::ProfileRemoved => "settings that no backend uses any more leave only the files",
            Self::UndescribedChange => "the file changes in a way that its record does not show",
            Self::BackendAdded => "HAProxy before 3.4 cannot add a backend at run time",
            Self::BackendRemoved => "HAProxy before 3.4 cannot remove a backend at run time",
            Self::BackendChanged => "a backend's settings cannot change at run time",
            Self::BackendHasSnippet => "a backend with a snippet cannot come or go at run time",
            Self::NamedBySnippet => "a snippet names it in a way that no runtime op reaches",
            Self::FileTooLarge => "the file is too large for this HAProxy's socket",
            Self::CrtListEntryChanged => "an entry cannot change at run time without a gap",
            Self::BackendNameInUse => "a backend of this name is still being deleted",
            Self::ServersFixed => "this backend cannot add or remove servers at run time",
            Self::ServerOptionsChanged => "a server's options cannot change at run time",
            Self::ServerOptionNotDynamic => "`add server` does not take this server's options",
            Self::FileNotLoaded => "HAProxy does not use this file, so only the file changes",
            Self::FileRemoved => "only the file is removed",
            Self::OpKindMissing => "the node's agent does not execute this kind of op",
            Self::TooManyOps => "the change needs more than 8,000 runtime ops",
            Self::TooManyPendingDeletes => "too many deletes would be waiting for a drain",
            Self::OpRefused => "HAProxy refused a runtime op",
            Self::ByHand => "an administrator changed the render",
            Self::Other => "a reason that this version does not know",
        }
    }
}

/// Why a part of a change is not made at run time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub code: ReasonCode,
    /// The section, backend, server or file concerned. May be empty.
    pub subject: String,
    pub message: String,
}

impl Reason {
    pub fn new(code: ReasonCode, subject: impl fmt::Display) -> Self {
        let subject = subject.to_string();
        let message = match subject.as_str() {
            "" => code.explanation().to_owned(),
            subject => format!("{subject}: {}", code.explanation()),
        };
        Self { code, subject, message }
    }
}

/// A verdict with its reasons, those that cause a reload first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename = "Ruling")]
pub struct ReloadDecision {
    pub verdict: Verdict,
    pub reasons: Vec<Reason>,
    /// How many reasons beyond [`MAX_REASONS`] are left out.
    pub omitted_reason_count: usize,
}

impl ReloadDecision {
    pub fn reload(reason: Reason) -> Self {
        Self { verdict: Verdict::Reload, reasons: vec![reason], omitted_reason_count: 0 }
    }
}
