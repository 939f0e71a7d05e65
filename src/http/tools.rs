//! `/tools`: lists the skills as tool definitions in a provider's format. `/mcp` takes the same query parameters.

use std::num::NonZeroUsize;

use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState,
    large_reply::SharedBody,
    request::{self, Query},
};
use crate::{
    call::Origin,
    envelope::Failure,
    gateway::{Authenticated, Gateway},
    provider::Provider,
    route::RouteRules,
    tools::{Omitted, Selection, ToolList},
    trust::Role,
};

#[derive(Clone, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ToolsQuery {
    /// The default is `openai`.
    provider: Option<Provider>,
    /// Ask the provider to enforce each schema that it can.
    strict: Option<bool>,
    /// Only these skills, separated by commas.
    names: Option<String>,
    /// Only skills with any of these tags, separated by commas.
    tags: Option<String>,
    /// Only the best matches for this request.
    q: Option<String>,
    /// At most this many skills. With `q` the default is 5.
    #[param(value_type = Option<u32>)]
    limit: Option<NonZeroUsize>,
    /// With `q`, the score from 0 to 1 below which nothing is listed. 0 turns that off.
    threshold: Option<f32>,
    /// `lazy` lists three tools that search, describe and call the skills.
    mode: Option<Mode>,
    /// `false` leaves out the gateway's own tools.
    builtins: Option<bool>,
    /// For `/mcp`: `false` gives the model references in place of images. It does not change the list.
    pub images: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Full,
    Lazy,
}

#[derive(Serialize, ToSchema)]
struct Tools {
    /// Ready to pass to the provider's SDK.
    tools: Vec<Value>,
    /// Present when a skill could not be listed.
    omitted: Option<Vec<Omitted>>,
}

/// List the skills as a provider's tools
#[utoipa::path(
    get, path = "/tools", tag = "calls", params(ToolsQuery),
    responses(
        (status = 200, description = "The tools. The same catalog always gives the same bytes", body = Tools),
        (status = 304, description = "The list still has the `ETag` in `If-None-Match`"),
    ),
)]
pub async fn list_tools(
    State(gateway): GatewayState,
    sender: Authenticated,
    Query(query): Query<ToolsQuery>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let (origin, header_check) = request::origin(sender, &headers);
    header_check?;
    let ToolList { body, etag } = query.list(&gateway, &origin, query.provider.unwrap_or_default()).await?;
    let cached_etags = headers.get_all(header::IF_NONE_MATCH).into_iter().filter_map(|line| line.to_str().ok());
    let is_unchanged = cached_etags
        .flat_map(|line| line.split(','))
        .any(|it| ["*", &etag].contains(&it.trim().trim_start_matches("W/")));
    let headers = [(header::ETAG, &*etag), (header::CACHE_CONTROL, "private, no-cache")];
    if is_unchanged {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    Ok((headers, [(header::CONTENT_TYPE, "application/json")], Extension(SharedBody), body).into_response())
}

impl ToolsQuery {
    /// Builds the tool list. A request in `q` is also kept as a routed question of the caller.
    pub async fn list(&self, gateway: &Gateway, origin: &Origin, provider: Provider) -> ApiResult<ToolList> {
        origin.caller.require(Role::Agent)?;
        let (list, routed) =
            gateway.tools.list(&origin.caller, provider, self.strict == Some(true), &self.selection()?).await?;
        if let (Some(query), Some(routed)) = (&self.q, routed) {
            gateway.router.record_query(
                origin.asker(),
                origin.asked_at,
                &origin.caller.credentials.masked_text(query),
                &routed,
            );
        }
        Ok(list)
    }

    /// Says which skills to list. It fails for an empty `q`, and for parameters that `mode=lazy` cannot honour.
    pub fn selection(&self) -> ApiResult<Selection> {
        let split_commas =
            |list: &String| list.split(',').map(str::trim).filter(|it| !it.is_empty()).map(String::from).collect();
        let selection = Selection {
            names: self.names.as_ref().map(split_commas),
            rules: RouteRules { tags: self.tags.as_ref().map(split_commas), ..RouteRules::default() },
            threshold: self.threshold,
            query: self.q.clone(),
            limit: self.limit.map(usize::from),
            lazy: self.mode == Some(Mode::Lazy),
            without_builtins: self.builtins == Some(false),
        };
        if selection.query.as_ref().is_some_and(|query| query.trim().is_empty()) {
            return Err(Failure::invalid(
                "`q` is empty. Give the user's request, or leave `q` out to list every skill.",
            ));
        } else if selection.lazy && selection != (Selection { lazy: true, ..Selection::default() }) {
            return Err(Failure::invalid(
                "`mode=lazy` lists no skills, only three built-ins, so it takes no `names`, `tags`, `q`, `limit` or `builtins=false`. Narrow it with X-Allow-Skills.",
            ));
        }
        Ok(selection)
    }
}
