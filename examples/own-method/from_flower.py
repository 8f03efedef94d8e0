"""A Flower client's training code, ported to a method. Only the last class is new."""

from collections import OrderedDict

import torch

import cellfed


def get_weights(net):
    return [value.cpu().numpy() for value in net.state_dict().values()]


def set_weights(net, parameters):
    pairs = zip(net.state_dict().keys(), parameters, strict=True)
    net.load_state_dict(OrderedDict({key: torch.tensor(value) for key, value in pairs}), strict=True)


def train(net, loader, epochs=1, lr=0.01):
    criterion = torch.nn.MSELoss()
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    net.train()
    running_loss = 0.0
    for _ in range(epochs):
        for features, targets in loader:
            optimizer.zero_grad()
            loss = criterion(net(features), targets)
            loss.backward()
            optimizer.step()
            running_loss += loss.item()
    return running_loss / (epochs * len(loader))


class FlowerClient:  # was a NumPyClient
    def __init__(self, net, loader, num_examples):
        self.net = net
        self.loader = loader
        self.num_examples = num_examples

    def fit(self, parameters, config):
        set_weights(self.net, parameters)
        train_loss = train(self.net, self.loader, lr=config["lr"])
        return get_weights(self.net), self.num_examples, {"train_loss": train_loss}


@cellfed.method.named("from_flower")
class FromFlower(cellfed.Method):
    """The default server-side hooks are equivalent to Flower's FedAvg strategy."""

    def train(self, local, received):
        net = local.module(received["model"])
        # `train` needs len(), so pass a list. The radio emulator charges each batch once, so train one epoch.
        client = FlowerClient(net, list(local.batches()), local.samples)
        _, _, metrics = client.fit(get_weights(net), {"lr": local.learning_rate})
        # Flower's list of arrays has no names, so take the weights from the module.
        return {"model": local.weights_of(net), **metrics}
