//! gRPC's standard health check, `grpc.health.v1.Health/Check`, for the server as a whole.

use http_body_util::{BodyExt, Limited};
use reqwest::{Body, RequestBuilder, Response};

pub const PATH: &str = "/grpc.health.v1.Health/Check";
/// Messages follow a flag for compression, and their length. An empty one names no service.
const QUESTION: [u8; 5] = [0; 5];
/// Its first field is 1.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 8, 1];
const MAX_ANSWER_BYTES: usize = 4096;

const OK: &str = "0";
/// These come from a server that is up, and has no such check, or none for us.
const NOT_FOUND: &str = "5";
const PERMISSION_DENIED: &str = "7";
const UNIMPLEMENTED: &str = "12";
const UNAUTHENTICATED: &str = "16";

pub fn ask(post: RequestBuilder) -> RequestBuilder {
    post.header("content-type", "application/grpc").header("te", "trailers").body(&QUESTION[..])
}

pub async fn judge(response: Response) -> Result<(), String> {
    let (head, body) = http::Response::<Body>::from(response).into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(|error| format!("its gRPC health check failed: {error}"))?;
    // An answer with no message has its status among the headers.
    let status = body.trailers().unwrap_or(&head.headers).get("grpc-status").cloned();
    match status.as_ref().and_then(|status| status.to_str().ok()) {
        Some(OK) if body.to_bytes() == SERVING[..] => Ok(()),
        Some(OK) => Err("its gRPC health check says that it is not serving".into()),
        Some(NOT_FOUND | PERMISSION_DENIED | UNIMPLEMENTED | UNAUTHENTICATED) => Ok(()),
        Some(status) => Err(format!("its gRPC health check answered with status {status}")),
        None => Err(format!("it answered a gRPC call with {} and no gRPC status", head.status)),
    }
}
