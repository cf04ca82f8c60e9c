//! A request to a declared route, which any client can then execute.

use std::fmt::Display;
use std::marker::PhantomData;
use std::time::Duration;

use actix_web::web::Bytes;
use reqwest::Method;
use serde::Serialize;
use serde_json::value::RawValue;
use shared::base::digest::Digest;
use shared::base::ids::{
    FleetName, NodeName, OperationId, ReplicaId, RequestId, ServiceName, TokenName,
};
use shared::spec::route::Host;
use shared::spec::secret::SecretName;

use super::content::Json;

/// What stands for the `{name}` in a route's path.
pub trait PathParameter: Display {
    fn segment(&self) -> String {
        self.to_string()
    }
}

impl PathParameter for FleetName {}
impl PathParameter for Host {}
impl PathParameter for NodeName {}
impl PathParameter for OperationId {}
impl PathParameter for ReplicaId {}
impl PathParameter for RequestId {}
impl PathParameter for SecretName {}
impl PathParameter for ServiceName {}
impl PathParameter for String {}
impl PathParameter for TokenName {}

impl PathParameter for Digest {
    fn segment(&self) -> String {
        self.hex()
    }
}

/// `A` is the form of its answer. Unless its body is a stream, it is cheap to clone and send again.
#[must_use]
pub struct Request<A, B = Bytes> {
    pub(crate) head: RequestHead,
    pub(crate) body: B,
    answer: PhantomData<fn() -> A>,
}

#[derive(Clone)]
pub(crate) struct RequestHead {
    pub method: Method,
    /// With the query.
    pub path: String,
    pub is_json: bool,
    pub timeout: Option<Duration>,
    /// Why the query or the body could not be encoded.
    pub error: Option<String>,
}

impl<A, B: Clone> Clone for Request<A, B> {
    fn clone(&self) -> Self {
        Self { head: self.head.clone(), body: self.body.clone(), answer: PhantomData }
    }
}

impl<A> Request<A> {
    pub(crate) fn new(method: Method, path: &str) -> Self {
        let head =
            RequestHead { method, path: path.into(), is_json: false, timeout: None, error: None };
        Self { head, body: Bytes::new(), answer: PhantomData }
    }

    pub(crate) fn with_parameter(mut self, value: &impl PathParameter) -> Self {
        self.head.path = fill_path(&self.head.path, value);
        self
    }

    pub(crate) fn with_query(mut self, query: &impl Serialize) -> Self {
        match serde_urlencoded::to_string(query) {
            Ok(query) if query.is_empty() => {}
            Ok(query) => self.head.path = format!("{}?{query}", self.head.path),
            Err(error) => self.head.error = Some(error.to_string()),
        }
        self
    }

    pub(crate) fn with_json(mut self, body: &impl Serialize) -> Self {
        self.head.is_json = true;
        match serde_json::to_vec(body) {
            Ok(body) => self.body = body.into(),
            Err(error) => self.head.error = Some(error.to_string()),
        }
        self
    }

    pub(crate) fn with_body<B>(self, body: B) -> Request<A, B> {
        Request { head: self.head, body, answer: PhantomData }
    }
}

impl<A, B> Request<A, B> {
    /// For the whole exchange, in place of the client's usual time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.head.timeout = Some(timeout);
        self
    }

    /// With the query, for those who are told where to ask.
    pub fn path(&self) -> &str {
        &self.head.path
    }
}

impl<T, B> Request<Json<T>, B> {
    /// Gives the answer's JSON as it came, with whatever a newer daemon has added.
    pub fn verbatim(self) -> Request<Json<Box<RawValue>>, B> {
        Request { head: self.head, body: self.body, answer: PhantomData }
    }
}

fn fill_path(template: &str, value: &impl PathParameter) -> String {
    let (before, rest) = template.split_once('{').expect("the path has a parameter");
    let (_, after) = rest.split_once('}').expect("the parameter's name ends");
    format!("{before}{}{after}", value.segment())
}
