//! Questions that change nothing.

use actix_web::web::{Data, Json, Query};
use shared::explanation::{Explanation, LossForecast, LossQuery, WhyQuery};
use transport::server::Answer;

use super::Shared;

pub async fn why(shared: Data<Shared>, Query(query): Query<WhyQuery>) -> Answer<Json<Explanation>> {
    Ok(Json(shared.fleet.read(move |engine, _| engine.view().why(&query.name)).await?))
}

pub async fn loss(
    shared: Data<Shared>,
    Json(query): Json<LossQuery>,
) -> Answer<Json<LossForecast>> {
    shared.fleet.await_roll_call().await;
    Ok(Json(shared.fleet.read(move |engine, _| engine.forecast_loss(&query.lose)).await?))
}
