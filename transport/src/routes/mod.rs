//! Every route of the daemons, declared once. The servers, their OpenAPI documents and the client are
//! all made from these declarations, so a handler or a call with other types does not compile.
//!
//! ```ignore
//! let run: RunStatus = client.execute(GetRun::request(&id)).await?; // In a caller.
//! vec![handle(GetRun, one)] // Beside `async fn one(id: Path<ReplicaId>) -> Answer<Json<RunStatus>>`.
//! ```
//!
//! A declaration has a summary, a name, an audience, a method and a path. Then come whichever it has of
//! `path(T)`, `query(T)` and `body(Json<T>)` or `body(Raw)`, which `request` takes in that order. After
//! `=>` come one of the answers in [`content`], and any options of [`Declaration`].

pub mod agent;
pub mod content;
pub mod coordinator;
mod declaration;
pub mod peer;
mod request;

pub(crate) use declaration::BODY_TIME;
pub use declaration::{Audience, Declaration, Declarations, Proof, Route};
pub use request::{PathParameter, Request};
