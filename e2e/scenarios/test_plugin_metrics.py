"""The series of volumes and plugins."""

from kubelab.access import Metrics
from kubelab.devices import WIDGET, create_claim, install_dra, install_widgets, schedule_with_claim, wanting
from kubelab.plugins import PodResources
from kubelab.pods import container
from kubelab.storage import AT_DATA, install_csi, local_claim, provision, wait_released
from kubelab.tools import until

STORAGE_OPERATIONS = "storage_operation_duration_seconds_count"


def counted(node, name, **labels):
    return until(lambda: Metrics(node, "/metrics").sum(name, **labels), f"{name} with {labels}", 20, 1)


def test_storage_operations_on_a_claim_are_labelled_with_its_plugin(node, pods):
    pods.create("p", container(**AT_DATA), volumes=[local_claim(node, pods, "data")])
    pods.ready("p")
    pods.delete("p")
    for operation in ("volume_mount", "volume_unmount"):
        for plugin in ("kubernetes.io/local-volume", "kubernetes.io/projected"):
            counted(node, STORAGE_OPERATIONS, operation_name=operation, volume_plugin=plugin, status="success")


def test_calls_to_a_csi_driver_are_counted_under_its_name(node, pods, plug):
    driver = install_csi(plug, node)
    pods.create("p", container(**AT_DATA), **provision(pods, driver))
    pods.ready("p")
    pods.delete("p")
    wait_released(driver)
    for operation in ("volume_mount", "volume_unmount", "unmount_device"):
        counted(node, STORAGE_OPERATIONS, operation_name=operation, volume_plugin=f"kubernetes.io/csi:{driver.name}",
                migrated="false", status="success")
    for method in ("NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume"):
        assert counted(node, "csi_operations_seconds_count", driver_name=driver.name, grpc_status_code="OK",
                       method_name=f"/csi.v1.Node/{method}", migrated="false") == len(driver.called(method))


def test_device_plugins_dra_and_the_pod_resources_api_have_their_series(node, pods, plug):
    install_widgets(plug, node, 1)
    driver = install_dra(plug, node)
    create_claim(pods, driver, "mine")
    schedule_with_claim(pods, "p", "mine", wanting(1, name="other"))
    pods.ready("p")
    PodResources(node).containers()
    for name, labels in [
        ("kubelet_device_plugin_registration_total", {"resource_name": WIDGET}),
        ("kubelet_device_plugin_alloc_duration_seconds_count", {"resource_name": WIDGET}),
        ("kubelet_pod_resources_endpoint_requests_list", {"server_api_version": "v1"}),
        ("dra_operations_duration_seconds_count", {"operation_name": "PrepareResources", "is_error": "false"}),
        ("dra_grpc_operations_duration_seconds_count", {
            "driver_name": driver.name, "grpc_status_code": "OK",
            "method_name": "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources"}),
        ("dra_resource_claims_in_use", {"driver_name": driver.name}),
        ("dra_resource_claims_in_use", {"driver_name": "<any>"}),
    ]:
        assert counted(node, name, **labels) == 1, name
    pods.delete("p")
    pods.gone("p")
    assert Metrics(node, "/metrics").sum("dra_resource_claims_in_use") == 0
