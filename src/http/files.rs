//! `/files`: uploads, downloads and deletes files.

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiResult, GatewayState, body, download,
    request::{self, Path, Query},
    upload,
};
use crate::{
    call::Origin,
    envelope::Failure,
    file_info::FileInfo,
    files::{Destination, TRANSFER_BYTES},
    gateway::{Authenticated, Gateway},
    trust::{Mask, Role},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UploadQuery {
    /// The file's name, such as `report.pdf`. It wins over the name in a form.
    name: Option<String>,
}

/// The bytes of a file.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes the bodies")]
struct Content(Vec<u8>);

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the form")]
struct UploadForm {
    file: Content,
}

/// Upload a file
///
/// The body is the file, or a multipart form with one. Pass the `id` that comes back to a parameter of `type: file`.
#[utoipa::path(
    post, path = "/files", tag = "files",
    request_body(content((Content = "application/octet-stream"), (UploadForm = "multipart/form-data"))),
    params(UploadQuery, ("X-On-Behalf-Of" = Option<String>, Header, description = "The end user whose file it is")),
    responses((status = 201, description = "The file is stored", body = FileInfo)),
)]
pub async fn upload_file(
    State(gateway): GatewayState,
    sender: Result<Authenticated, Failure>,
    query: Result<Query<UploadQuery>, Failure>,
    headers: HeaderMap,
    mut body: Body,
) -> ApiResult<Response> {
    let stored = async { store_upload(&gateway, origin(sender?, &headers)?, query?.0.name, &headers, &mut body).await };
    let file = Box::pin(stored).await.inspect_err(|_| body::discard(body, &headers))?;
    Ok((StatusCode::CREATED, [(header::LOCATION, file.url.clone())], Json(file)).into_response())
}

async fn store_upload(
    gateway: &Gateway,
    origin: Origin,
    name: Option<String>,
    headers: &HeaderMap,
    body: &mut Body,
) -> ApiResult<FileInfo> {
    let (files, caller) = (&gateway.files, &origin.caller);
    caller.require(Role::Agent)?;
    let least_size = upload::least_size(headers, body.size_hint().lower());
    files.check_size(least_size)?;
    files.check_quota(&caller.project, least_size).await?;
    let _memory = gateway.memory.for_caller(&caller.name).hold(TRANSFER_BYTES).await?;
    let spool = files.spool(&caller.project);
    let file = upload::receive(body, headers, name.as_deref(), spool, gateway.config.http.body_timeout).await?;
    let (owner, asked_at, hold) = (origin.principal(), origin.asked_at, files.usual_hold());
    let to = Destination { owner, asked_at, invocation_id: None, skill: None, hold, mask: &Mask::default() };
    Ok(files.save(vec![file], &to).await?.remove(0))
}

/// Download a file
///
/// A file is open to its owner, its project's auditors, admins, and the approvers of a call that has it.
#[utoipa::path(
    get, path = "/files/{id}", tag = "files",
    params(("id" = String, Path), ("X-On-Behalf-Of" = Option<String>, Header, description = "The end user whose file it is")),
    responses((status = 200, description = "The file", content_type = "*/*")),
)]
pub async fn download_file(
    State(gateway): GatewayState,
    sender: Authenticated,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let Origin { caller, on_behalf_of, .. } = origin(sender, &headers)?;
    let file = gateway.files.readable(&caller, on_behalf_of.as_deref(), &id).await?;
    download::attachment(&gateway, &caller, file).await
}

/// Delete a file
///
/// Only its owner may delete a file. That is refused while a write's record or an open approval has the file.
#[utoipa::path(
    delete, path = "/files/{id}", tag = "files",
    params(("id" = String, Path), ("X-On-Behalf-Of" = Option<String>, Header, description = "The end user whose file it is")),
    responses((status = 204, description = "The file is gone")),
)]
pub async fn delete_file(
    State(gateway): GatewayState,
    sender: Authenticated,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> ApiResult<StatusCode> {
    let Origin { caller, on_behalf_of, .. } = origin(sender, &headers)?;
    gateway.files.delete(&caller, on_behalf_of.as_deref(), &id).await.map(|()| StatusCode::NO_CONTENT)
}

fn origin(sender: Authenticated, headers: &HeaderMap) -> ApiResult<Origin> {
    let (origin, header_check) = request::origin(sender, headers);
    header_check.map(|()| origin)
}
