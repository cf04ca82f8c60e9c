//! Questions that change nothing.

use actix_web::web::{Data, Json, Query, ReqData};
use planner::authority::Printed;
use shared::api::explanation::{Explanation, LossForecast, LossQuery, WhyQuery};
use transport::http::handlers::{Handled, handle};
use transport::http::server::Answer;
use transport::routes::coordinator::{Explain, ForecastLoss, Who};

use super::{ApiState, Caller};

pub fn routes() -> Vec<Handled<Who>> {
    vec![handle(Explain, why), handle(ForecastLoss, loss)]
}

async fn why(
    api: Data<ApiState>,
    caller: ReqData<Caller>,
    Query(query): Query<WhyQuery>,
) -> Answer<Json<Explanation>> {
    let role = caller.into_inner().role;
    let why = api
        .fleet
        .read(move |engine, _| Ok(engine.view().why(&query.name)?.seen_by(&role, engine.fleet())));
    Ok(Json(why.await?))
}

async fn loss(api: Data<ApiState>, Json(query): Json<LossQuery>) -> Answer<Json<LossForecast>> {
    api.fleet.await_first_reports().await;
    Ok(Json(api.fleet.read(move |engine, _| engine.forecast_loss(&query.lose)).await?))
}
