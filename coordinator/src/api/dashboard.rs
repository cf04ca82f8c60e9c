//! The dashboard's files. They hold nothing of the fleet: the page asks the API with a token.

use actix_web::HttpResponse;
use actix_web::web::{Json, Path, ReqData};
use shared::api::access::SignedIn;
use shared::wire::{Problem, ProblemCode};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{GetDashboardFile, GetDashboardPage, Who, WhoAmI};

use super::Caller;

/// Only these files run. With Trusted Types and no policy, the browser refuses to parse any
/// string as HTML, even if a script asks it to.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; \
                      trusted-types 'none'";

macro_rules! embedded {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../dashboard/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embedded! {
    "icon.svg" "base.css" "fleet.css" "layout.css"
    "api.js" "dom.js" "events.js" "format.js" "logs.js" "main.js" "nodes.js" "operations.js"
    "overview.js" "parts.js" "picture.js" "plan.js" "proxies.js" "review.js" "services.js"
    "steps.js" "store.js" "tiles.js" "widgets.js"
};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(GetDashboardPage, page), handle(GetDashboardFile, file), handle(WhoAmI, whoami)]
}

fn serve(media_type: &str, text: &'static str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type(format!("{media_type}; charset=utf-8"))
        .insert_header(("content-security-policy", POLICY))
        .insert_header(("x-content-type-options", "nosniff"))
        .insert_header(("referrer-policy", "no-referrer"))
        .insert_header(("cross-origin-opener-policy", "same-origin"))
        // After an upgrade, no page is put together from two versions.
        .insert_header(("cache-control", "no-cache"))
        .body(text)
}

async fn page() -> HttpResponse {
    serve("text/html", include_str!("../../dashboard/index.html"))
}

async fn file(name: Path<String>) -> Answer<HttpResponse> {
    let found = FILES.iter().find(|(known, _)| *known == name.as_str());
    let (name, text) = found
        .ok_or_else(|| Problem::new(ProblemCode::NotFound, "the dashboard has no such file"))?;
    let media_type = match name.rsplit('.').next() {
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript",
    };
    Ok(serve(media_type, text))
}

async fn whoami(caller: ReqData<Caller>) -> Json<SignedIn> {
    let Caller { name, role, .. } = caller.into_inner();
    Json(SignedIn { name, role })
}
