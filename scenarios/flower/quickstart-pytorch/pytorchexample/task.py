"""The model, the data and the training loop."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

digits = None  # Loaded once in each process.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 10)

    def forward(self, images):
        return self.fc(images)


def load_data(partition_id, num_partitions, batch_size):
    """Partitions of equal size, since the DP wrapper's noise is for equal weights."""
    global digits
    if digits is None:
        digits = load_digits(return_X_y=True)
    size = len(digits[1]) // num_partitions
    images, labels = (torch.tensor(array[partition_id * size : (partition_id + 1) * size]) for array in digits)
    images, cut = images.float() / 16, size * 4 // 5
    trainloader = DataLoader(TensorDataset(images[:cut], labels[:cut]), batch_size, shuffle=True)
    return trainloader, DataLoader(TensorDataset(images[cut:], labels[cut:]), batch_size)


def train(net, trainloader, epochs, lr):
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    total = 0.0
    for _ in range(epochs):
        for images, labels in trainloader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(trainloader))


@torch.no_grad()
def test(net, testloader):
    loss = correct = 0.0
    for images, labels in testloader:
        outputs = net(images)
        loss += nn.functional.cross_entropy(outputs, labels, reduction="sum").item()
        correct += (outputs.argmax(1) == labels).sum().item()
    return loss / len(testloader.dataset), correct / len(testloader.dataset)
