"""What runs in the processes of an app that trains with Opacus. Importing it imports torch and Opacus."""
