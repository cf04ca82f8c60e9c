//! What a caller gets for each form of answer.

use reqwest::{Response, StatusCode};
use serde::de::DeserializeOwned;
use shared::wire::{Problem, ProblemCode};

use super::Client;
use crate::routes::content::{Exists, IfChanged, Json, NoContent, Raw};

type Sent = Result<Response, Problem>;

pub trait Readable {
    type Value;

    fn read(
        client: &Client,
        sent: Sent,
    ) -> impl Future<Output = Result<Self::Value, Problem>> + Send;
}

impl<T: DeserializeOwned> Readable for Json<T> {
    type Value = T;

    async fn read(client: &Client, sent: Sent) -> Result<T, Problem> {
        client.decode(sent?).await
    }
}

impl<T: DeserializeOwned> Readable for IfChanged<T> {
    type Value = Option<T>;

    async fn read(client: &Client, sent: Sent) -> Result<Option<T>, Problem> {
        let response = sent?;
        if response.status() == StatusCode::NOT_MODIFIED {
            return Ok(None);
        }
        client.decode(response).await.map(Some)
    }
}

impl Readable for NoContent {
    type Value = ();

    async fn read(_: &Client, sent: Sent) -> Result<(), Problem> {
        sent.map(drop)
    }
}

impl Readable for Exists {
    type Value = bool;

    async fn read(_: &Client, sent: Sent) -> Result<bool, Problem> {
        match sent {
            Err(problem) if problem.code == ProblemCode::NotFound => Ok(false),
            sent => sent.map(|_| true),
        }
    }
}

impl Readable for Raw {
    type Value = Response;

    async fn read(_: &Client, sent: Sent) -> Sent {
        sent
    }
}
