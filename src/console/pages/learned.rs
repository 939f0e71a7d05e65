//! The list of what the router has learned, from which an admin can delete.

use axum::response::Response;
use url::form_urlencoded;

use crate::{
    console::{
        fields::FormFields,
        request::{PageRequest, PostedForm},
    },
    envelope::Failure,
    json::{JsonText, json_text},
    store::learning::ExampleFilter,
};

const PAGE_SIZE: usize = 50;
const FILTERS: [&str; 4] = ["skill", "project", "caller", "on_behalf_of"];

pub async fn list(request: PageRequest, query: FormFields) -> Response {
    request.show_search("learned.html", context(&request, &query)).await
}

/// Deletes one example, and returns to the search that listed it.
pub async fn delete(PostedForm(request, form): PostedForm) -> Response {
    let deleted = async {
        let one = ExampleFilter { id: Some(form.text("id").into()), ..ExampleFilter::default() };
        request.log()?.delete_learned(one).await?;
        let search = FILTERS.into_iter().filter_map(|name| Some((name, form.given(name)?)));
        Ok(format!("/ui/learned?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(search).finish()))
    };
    request.submit(deleted, "learned.html", context(&request, &form)).await
}

async fn context(request: &PageRequest, fields: &FormFields) -> Result<JsonText, Failure> {
    let given = |name| fields.given(name).map(|value| value.trim().to_owned());
    let [skill, project, caller, on_behalf_of] = FILTERS.map(given);
    let filter = ExampleFilter { skill, project, caller, on_behalf_of, cursor: given("cursor"), ..Default::default() };
    let learned = request.log()?.list_learned(filter, PAGE_SIZE).await?;
    Ok(json_text!({"learned": learned, "is_on": request.gateway.router.learner.is_some()}))
}
