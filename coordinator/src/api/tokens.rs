//! Access tokens and join tokens.

use actix_web::web::{Data, Json, Path, ReqData};
use shared::api::access::{Access, AccessRequest, ListedJoinToken};
use shared::api::requests::{IssuedToken, TokenRequest};
use shared::base::digest::Digest;
use shared::base::ids::TokenName;
use shared::base::units::Period;
use shared::spec::placement::MAX_LABELS;
use shared::wire::Problem;
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::pki::token::{Purpose, Token};
use transport::routes::content::NoContent;
use transport::routes::coordinator::{
    CreateAccessToken, CreateJoinToken, ListAccessTokens, ListJoinTokens, RevokeToken, Who,
};

use super::{ApiState, Caller, bad_request};

const LONGEST_VALIDITY: Period = Period::seconds(365 * 24 * 3600);

pub fn routes() -> Vec<Handled<Who>> {
    vec![
        handle(ListAccessTokens, list_access_tokens),
        handle(CreateAccessToken, create_access_token),
        handle(RevokeToken, revoke),
        handle(ListJoinTokens, list_join_tokens),
        handle(CreateJoinToken, create_join_token),
    ]
}

async fn create_access_token(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(request): Json<AccessRequest>,
) -> Answer<Json<IssuedToken>> {
    check_validity(request.valid_for)?;
    let token = Token::generate(Purpose::Access, api.keys.trust().issuer);
    let (secret, who) = (Digest::of(&token.secret), caller.confirmed_as_maker(&api)?);
    let expires_at = api.fleet.add_access_token(request, secret, who).await?;
    Ok(Json(IssuedToken { expires_at, token: token.to_string() }))
}

async fn list_access_tokens(api: Data<ApiState>) -> Answer<Json<Vec<Access>>> {
    Ok(Json(
        api.fleet
            .read(|engine, _| {
                Ok(engine.fleet().access_tokens().map(|token| token.access.clone()).collect())
            })
            .await?,
    ))
}

async fn revoke(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    name: Path<TokenName>,
) -> Answer<NoContent> {
    let who = caller.into_inner().name;
    api.fleet.revoke_token(name.into_inner(), who).await?;
    Ok(NoContent)
}

fn check_validity(time: Period) -> Result<(), Problem> {
    time.within(Period::milliseconds(1), LONGEST_VALIDITY).map(drop).map_err(bad_request)
}

async fn create_join_token(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Json(request): Json<TokenRequest>,
) -> Answer<Json<IssuedToken>> {
    check_validity(request.valid_for)?;
    if request.grant.labels.len() > MAX_LABELS {
        return Err(bad_request(format_args!("a node can have at most {MAX_LABELS} labels")).into());
    }
    if request.grant.roles.is_empty() {
        return Err(bad_request("a token needs at least one role").into());
    }
    let token = Token::generate(Purpose::Join, api.keys.trust().issuer);
    let (secret, who) = (Digest::of(&token.secret), caller.confirmed_as_maker(&api)?);
    let expires_at = api.fleet.add_join_token(request, secret, who).await?;
    Ok(Json(IssuedToken { expires_at, token: token.to_string() }))
}

async fn list_join_tokens(api: Data<ApiState>) -> Answer<Json<Vec<ListedJoinToken>>> {
    let listed = api.fleet.read(|engine, now| {
        let valid = engine.fleet().join_tokens().filter(|it| it.expires_at > now.wall);
        Ok(valid
            .map(|it| ListedJoinToken {
                name: it.name(),
                grant: it.grant.clone(),
                created_by: it.created_by.clone(),
                expires_at: it.expires_at,
            })
            .collect())
    });
    Ok(Json(listed.await?))
}
