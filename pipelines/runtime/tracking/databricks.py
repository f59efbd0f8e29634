"""On Databricks, an experiment's name is a path in the workspace."""

from pipelines.runtime.errors import UsageError, brief


def experiment_name(name: str, uri: str) -> str:
    """On Databricks, put a plain name in the user's own folder. Any other name stays as it is."""
    if not uri.startswith("databricks") or name.startswith("/"):
        return name
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    try:
        me = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET").json()
        return f"/Users/{me['userName']}/{name}"
    except Exception as error:
        raise UsageError(
            f"Databricks did not say who you are ({brief(error)}). Check your credentials, or give the experiment's "
            f"whole path, such as mlflow.experiment=/Shared/{name}"
        ) from error
