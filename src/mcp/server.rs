//! Says what the server offers, and hands each of MCP's methods to the file that answers it.

use std::sync::Arc;

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CacheScope, CallToolRequestParams, CallToolResponse, CancelTaskParams, GetSkillRequestParams, GetSkillResult,
        GetTaskParams, GetTaskResult, Implementation, ListResourceTemplatesResult, ListResourcesResult,
        ListSkillsResult, ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse,
        ServerCapabilities, ServerConfig, SubscriptionFilter, UpdateTaskParams,
    },
    service::{RequestContext, SubscriptionContext},
};

use super::{
    changes,
    client::{CACHE_MS, Client},
    packages::Packages,
    tasks, tools,
};
use crate::gateway::Gateway;

type Context = RequestContext<RoleServer>;
type Answer<T> = Result<T, ErrorData>;

#[derive(Clone)]
pub struct Server {
    pub gateway: Arc<Gateway>,
    pub packages: Packages,
}

/// What a caller is shown depends on its rights, so no cache may share it.
macro_rules! briefly_cached {
    ($result:expr) => {
        $result.with_ttl_ms(CACHE_MS).with_cache_scope(CacheScope::Private)
    };
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let tools = ServerCapabilities::builder().enable_tools().enable_tool_list_changed().enable_tasks();
        let capabilities = tools.enable_resources().enable_resources_list_changed().enable_skills().build();
        ServerConfig::new(capabilities).with_server_info(Implementation::new("skillgate", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(&self, _: Option<PaginatedRequestParams>, context: Context) -> Answer<ListToolsResult> {
        Ok(briefly_cached!(ListToolsResult::with_all_items(tools::list(&self.gateway, Client::of(&context)?).await?)))
    }

    async fn call_tool(&self, request: CallToolRequestParams, context: Context) -> Answer<CallToolResponse> {
        tools::call(&self.gateway, request, &context).await
    }

    async fn get_task(&self, request: GetTaskParams, context: Context) -> Answer<GetTaskResult> {
        tasks::get(&self.gateway, Client::of(&context)?, &request.task_id).await.map(GetTaskResult::new)
    }

    /// No task asks for input, so there is only its id to check.
    async fn update_task(&self, request: UpdateTaskParams, context: Context) -> Answer<()> {
        tasks::find(&self.gateway, Client::of(&context)?, &request.task_id).await.map(drop)
    }

    async fn cancel_task(&self, request: CancelTaskParams, context: Context) -> Answer<()> {
        tasks::cancel(&self.gateway, Client::of(&context)?, &request.task_id).await
    }

    async fn list_skills(&self, page: Option<PaginatedRequestParams>, context: Context) -> Answer<ListSkillsResult> {
        let (packages, cursor) = self.packages.page(&self.gateway, Client::of(&context)?, page).await?;
        let mut list = ListSkillsResult::with_all_items(packages.iter().map(|package| package.entry()).collect());
        list.next_cursor = cursor;
        Ok(briefly_cached!(list))
    }

    async fn get_skill(&self, request: GetSkillRequestParams, context: Context) -> Answer<GetSkillResult> {
        let entry = self.packages.entry(&self.gateway, Client::of(&context)?, &request.uri).await?;
        Ok(briefly_cached!(GetSkillResult::new(entry)))
    }

    async fn list_resources(
        &self,
        page: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Answer<ListResourcesResult> {
        let (packages, cursor) = self.packages.page(&self.gateway, Client::of(&context)?, page).await?;
        let mut list =
            ListResourcesResult::with_all_items(packages.iter().flat_map(|package| package.resources()).collect());
        list.next_cursor = cursor;
        Ok(briefly_cached!(list))
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        _: Context,
    ) -> Answer<ListResourceTemplatesResult> {
        Ok(briefly_cached!(ListResourceTemplatesResult::with_all_items(Vec::new())))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        context: Context,
    ) -> Answer<ReadResourceResponse> {
        Ok(briefly_cached!(self.packages.read(&self.gateway, Client::of(&context)?, &request.uri).await?).into())
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, subscription: SubscriptionContext) -> Answer<()> {
        changes::notify(&self.gateway, &subscription).await;
        Ok(())
    }
}
