//! Questions that change nothing.

use actix_web::web::{Data, Json, Query, ReqData};
use planner::authority::Printed;
use shared::api::explanation::{Explanation, LossForecast, LossQuery, WhyQuery};
use transport::http::server::Answer;

use super::Shared;
use super::access::Caller;

pub async fn why(
    shared: Data<Shared>,
    caller: ReqData<Caller>,
    Query(query): Query<WhyQuery>,
) -> Answer<Json<Explanation>> {
    let role = caller.into_inner().role;
    let why = shared
        .fleet
        .read(move |engine, _| Ok(engine.view().why(&query.name)?.seen_by(&role, engine.fleet())));
    Ok(Json(why.await?))
}

pub async fn loss(
    shared: Data<Shared>,
    Json(query): Json<LossQuery>,
) -> Answer<Json<LossForecast>> {
    shared.fleet.await_roll_call().await;
    Ok(Json(shared.fleet.read(move |engine, _| engine.forecast_loss(&query.lose)).await?))
}
